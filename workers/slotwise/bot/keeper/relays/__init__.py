"""A keeper's part in relays. It makes their pipes, terminals and sockets with the user's rights.

It hands the far ends to the bot, which carries the bytes, so no relay's data passes through here.
"""
