"""The bot's end of relays: it carries bytes between an API and what a keeper has started."""
