"""What the client, the API and the bot agree on about a task's `script`."""

SCRIPT_WORD = "{script}"
"""In a command, this word stands for the path of the script's file."""

SCRIPT_VARIABLE = "SLOTWISE_SCRIPT"
"""It holds the same path."""

MAX_SCRIPT_BYTES = 2**20
