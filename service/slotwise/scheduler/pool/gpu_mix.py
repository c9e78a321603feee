"""The kinds of GPU job that have lately arrived, which placement leaves room for."""

from slotwise.common.units import MAX_AMOUNT
from slotwise.scheduler.model.bite import Bite
from slotwise.scheduler.pool.memory import Memory

_SEEN, _MIX = "gpus/seen", "gpus/mix"
_KINDS_COUNTED = 96
_KINDS_IN_MIX = 48
_JOBS_REMEMBERED = 4096


class GpuMix:
    """Counts of arrivals by kind, kept in the memory so that a restart decides alike.

    The mix is drawn from the counts only when they have grown by a quarter. What was worked out
    from it thus stays good for a while.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    @property
    def kinds(self) -> list[list[int]]:
        """For each of the commonest kinds, its count and then its mean `Bite`."""
        kinds: list[list[int]] = self._memory.values.get(_MIX, [])
        return kinds

    def add(self, bite: Bite) -> None:
        due_in, before = self._memory.values.get(_SEEN, (0, {}))
        sums, kind = dict(before), _kind(bite)
        if kind not in sums and len(sums) == _KINDS_COUNTED:
            del sums[min(sums, key=lambda each: (sums[each][0], each))]
        added = (1, *(min(amount, MAX_AMOUNT) for amount in bite))
        sums[kind] = [a + b for a, b in zip(sums.get(kind, (0, 0, 0, 0)), added, strict=True)]
        if not due_in:
            commonest = sorted(sums.values(), reverse=True)[:_KINDS_IN_MIX]
            self._memory.put(_MIX, [[n, *(each // n for each in rest)] for n, *rest in commonest])
            if sum(count for count, *_ in sums.values()) > _JOBS_REMEMBERED:
                sums = _halved(sums)
            due_in = sum(count for count, *_ in sums.values()) // 4 + 1
        self._memory.put(_SEEN, [due_in - 1, sums])


def _kind(bite: Bite) -> str:
    """Like jobs have the same GPUs, and slots and memory within a factor of about 1.4 and 2."""
    return f"{bite.gpus}/{(bite.slots**2).bit_length()}/{bite.mem.bit_length()}"


def _halved(sums: dict[str, list[int]]) -> dict[str, list[int]]:
    return {
        kind: [each * (row[0] // 2) // row[0] for each in row]
        for kind, row in sums.items()
        if row[0] > 1
    }
