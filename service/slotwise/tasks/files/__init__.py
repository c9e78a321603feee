"""Inputs and collected files. Each content is stored once, and its hash gives no access."""
