"""Long questions are answered in a child process, as a thread would compete with the leader."""

import asyncio
import contextlib
import pickle
import sys
from subprocess import PIPE

from slotwise.v1.pools_pb2 import Explanation


async def answer_in_child(module: str, question: tuple[object, ...]) -> Explanation | None:
    """Runs a module that reads the pickled question on stdin. Gives None if it failed."""
    pickled = await asyncio.to_thread(pickle.dumps, tuple(question))
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", module, stdin=PIPE, stdout=PIPE
    )
    try:
        output, _ = await child.communicate(pickled)
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
    return None if child.returncode else Explanation.FromString(output)
