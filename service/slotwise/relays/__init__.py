"""The API's part in relays: it brings a client's call and a bot's together, and stores nothing."""
