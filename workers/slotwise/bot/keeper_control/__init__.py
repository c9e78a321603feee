"""The bot's side of its keepers: starting them, talking to them and replacing them."""
