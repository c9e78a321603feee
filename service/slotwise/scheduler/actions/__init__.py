"""What a cycle can do for a job: allocate, book a later start, or evict."""
