"""LSF resource requests: their grammar, their typed form and what they resolve to."""
