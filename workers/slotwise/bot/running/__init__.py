"""Running a claimed attempt: its files come in, a keeper runs its command, its files go out."""
