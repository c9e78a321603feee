"""What both ends of a relay agree on."""

CHUNK_BYTES = 2**18
"""The most input or output that goes in one frame."""
MAX_FRAME_BYTES = 2**20
INPUT_WINDOW_BYTES = 2**21
"""The most input that may be on its way.

It fits in gRPC's own window, so a process that reads nothing can't keep a hang-up from its bot.
"""
FRAMES_KEPT = 16
"""The most frames of a resumable relay that a bot sends before the client has counted them."""
MAX_PORT = 65535

ALREADY_ATTACHED = "that command already has a client"
