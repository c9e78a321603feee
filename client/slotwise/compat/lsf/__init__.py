"""LSF's bsub, bjobs and bkill, for scripts that were written for them."""
