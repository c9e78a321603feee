"""The rules for reservations, from their creation to their end."""
