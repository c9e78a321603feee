"""What the core gives back: decisions, views of its state, and traces."""
