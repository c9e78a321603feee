"""What the command line and the front ends share: connecting, printing and following tasks."""
