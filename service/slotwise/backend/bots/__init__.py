"""The rules for bots: sessions, polls and drains."""
