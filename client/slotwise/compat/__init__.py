"""Front ends: the commands of other schedulers, translated onto the client. Each is a folder."""
