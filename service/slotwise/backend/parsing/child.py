"""Parses requests. Run as a program, it answers each line of JSON text with a pickled result."""

import json
import pickle
import sys

from slotwise.common.errors import InputError
from slotwise.request.model import Request
from slotwise.request.parser import parse_request

SIZE_BYTES = 4
"""Each answer starts with its size, big-endian."""


def parse(text: str) -> Request | str:
    """Returns the parsed request, or a message that says what is wrong with it."""
    try:
        return parse_request(text)
    except InputError as error:
        return str(error)


if __name__ == "__main__":
    # The input ends when the parent does.
    for line in sys.stdin.buffer:
        answer = pickle.dumps(parse(json.loads(line)))
        sys.stdout.buffer.write(len(answer).to_bytes(SIZE_BYTES) + answer)
        sys.stdout.buffer.flush()
