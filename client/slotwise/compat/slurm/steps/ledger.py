"""The file through which a job's `srun`s number their steps and share out its CPUs and GPUs.

Its length counts the steps. A lock on one byte stands for one CPU or GPU, so the kernel frees what
a step had however its `srun` ends.
"""

import fcntl
import os
import time
from collections.abc import Callable, Sequence

from slotwise.compat.slurm.steps.layout import Node, Request, Share, lay_out

_BYTES_FOR_EACH_KIND = 2**21
_PAUSE_SECONDS = 0.25


class Ledger:
    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_APPEND)

    def close(self) -> None:
        os.close(self._descriptor)

    def next_step(self) -> int:
        """The file starts with one byte."""
        os.write(self._descriptor, b"\n")
        return os.lseek(self._descriptor, 0, os.SEEK_CUR) - 2

    def take(
        self, request: Request, nodes: Sequence[Node], on_wait: Callable[[], None]
    ) -> list[Share]:
        """Waits until the step fits beside the others, and keeps its room until `close`."""
        while not (shares := self._try_to_take(request, nodes)):
            on_wait()
            time.sleep(_PAUSE_SECONDS)
        return shares

    def _try_to_take(self, request: Request, nodes: Sequence[Node]) -> list[Share]:
        # Byte 0 lets one srun choose at a time.
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX, 1, 0)
        free = list(map(self._lock_what_is_free, nodes))
        shares = lay_out(request, free)
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 0, 1)
        for share in shares:
            self._lock_what_is_free(share.node)
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, 0)
        return shares

    def _lock_what_is_free(self, node: Node) -> Node:
        first_cpu = 1 + 2 * node.rank * _BYTES_FOR_EACH_KIND
        first_gpu = first_cpu + _BYTES_FOR_EACH_KIND
        return node._replace(
            cpus=[cpu for cpu in node.cpus if self._lock(first_cpu + cpu)],
            gpus=[gpu for gpu in node.gpus if self._lock(first_gpu + gpu)],
        )

    def _lock(self, byte: int) -> bool:
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True
