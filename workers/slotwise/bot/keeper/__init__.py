"""A keeper is a small process that runs one command at a time for the bot, and is then reused.

It is a subreaper, so every process that a command starts stays its descendant, and one system call
tells whether all of them are gone. Each running command has a keeper, so this package imports only
light parts of the standard library.

`drivers` starts commands, `files` looks after their files, and `main` puts the two together.
"""
