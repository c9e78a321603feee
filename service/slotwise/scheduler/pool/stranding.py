"""How much GPU a placement would strand: leave free, but of no use to the jobs that tend to come.

The idea is that of fragmentation gradient descent (Weng et al., USENIX ATC 2023). Here a host's
GPUs also count only so far as its slots and memory could feed them.
"""

import hashlib
from typing import NamedTuple

import numpy as np

from slotwise.common.units import GPU, PARTS_PER_GPU
from slotwise.farmfile.model import SLOTS
from slotwise.scheduler.model.bite import Bite
from slotwise.scheduler.pool.gpu_mix import GpuMix
from slotwise.scheduler.pool.gpus import GpuLayout, gpu_layout
from slotwise.scheduler.pool.hosts import Amounts, Columns, Scores
from slotwise.scheduler.pool.room import Room

_MAX_ANSWERS_KEPT = 2**18
_SALTS = np.frombuffer(hashlib.shake_128().digest(8 * (PARTS_PER_GPU + 3)), "<i8")
"""Patternless numbers, from which the state of a host gets a 64-bit fingerprint."""


class _Answers(NamedTuple):
    """For one bite, each host's latest answer and the state that it was for."""

    fingerprint: Amounts
    loss: Scores
    free_on_best: Amounts
    """What is free on the GPU that a share should go to."""
    by_fingerprint: dict[int, tuple[float, int]]
    """Those two, for other states that have been met."""


class _Worth:
    """The GPU that a job drawn from the mix could use on a host, times the count of the mix."""

    def __init__(self, kinds: list[list[int]]) -> None:
        self.kinds = kinds
        self._counts, self._gpus, self._slots, self._mem = np.array(kinds, float).T
        each = np.minimum(self._gpus, PARTS_PER_GPU)
        self.usable = np.arange(PARTS_PER_GPU + 1)[:, None] // each * each
        """By what is free on one GPU, how much of that each kind could fill."""
        self._gpus_in_all, self._slots_in_all, self._mem_in_all = (
            float(sum(kind[0] * kind[at] for kind in kinds)) for at in (1, 2, 3)
        )

    def of(self, usable: Scores, slots: Amounts, mem: Amounts) -> Scores:
        fits = (slots[:, None] >= self._slots) & (mem[:, None] >= self._mem)
        # These are whole numbers, so their sum is exact in whatever order it is added up.
        fillable = (np.floor(usable / self._gpus) * fits) @ (self._gpus * self._counts)
        fed = slots / self._slots_in_all
        if self._mem_in_all:
            fed = np.minimum(fed, mem / self._mem_in_all)
        worth: Scores = np.minimum(fillable, fed * (self._gpus_in_all * self._counts.sum()))
        return worth


class Stranding:
    """Ranks hosts and GPUs by the worth that a job would take from them, least first."""

    def __init__(self, mix: GpuMix) -> None:
        self.mix = mix
        self._worth: _Worth | None = None
        self._layout: GpuLayout | None = None
        self._answers: dict[Bite, _Answers] = {}

    def scores(self, room: Room, bite: Bite, candidates: Columns) -> Scores:
        """A score for every host, of which only the candidates' mean anything."""
        if not bite.gpus:
            bare = room.free(GPU) <= 0
            if bare[candidates].any():
                return bare.astype(np.float64)  # These have nothing to strand.
        return -self._answer(room, bite, candidates).loss

    def free_on_best(self, room: Room, bite: Bite, column: int) -> int:
        """What is free on the GPU of this host where a share strands least."""
        return int(self._answer(room, bite, np.array([column])).free_on_best[column])

    def _answer(self, room: Room, bite: Bite, candidates: Columns) -> _Answers:
        """Works out only the hosts that have changed, and only one of those that are alike."""
        layout, kinds = gpu_layout(room.table), self.mix.kinds
        hosts = layout.counts.size
        if not self._worth or self._worth.kinds is not kinds or self._layout is not layout:
            self._worth, self._layout, self._answers = _Worth(kinds), layout, {}
        if bite not in self._answers:
            if len(self._answers) * hosts > _MAX_ANSWERS_KEPT:
                self._answers.clear()
            self._answers[bite] = _Answers(
                np.zeros(hosts, np.int64), np.zeros(hosts), np.zeros(hosts, np.int64), {}
            )
        answers, candidates = self._answers[bite], candidates[layout.counts[candidates] > 0]
        free, slots, mem = np.maximum(room.free_gpus(), 0), room.free(SLOTS), room.free("mem")
        prints = layout.by_host(np.add, _SALTS[free])[candidates]
        prints += slots[candidates] * _SALTS[-1] + mem[candidates] * _SALTS[-2]
        changed = prints != answers.fingerprint[candidates]
        if changed.any():
            stale, states = candidates[changed], prints[changed].tolist()
            known = answers.by_fingerprint
            if len(known) > hosts:
                known.clear()
            pairs = zip(states, stale.tolist(), strict=True)
            if new := {state: column for state, column in pairs if state not in known}:
                at = np.array(list(new.values()))
                positions, starts = layout.positions(at)
                loss, best = _losses(self._worth, bite, free[positions], starts, slots[at], mem[at])
                known.update(zip(new, zip(loss.tolist(), best.tolist(), strict=True), strict=True))
            answers.fingerprint[stale] = states
            answers.loss[stale], answers.free_on_best[stale] = np.array(
                [known[s] for s in states]
            ).T
        return answers


def _losses(
    worth: _Worth, bite: Bite, free: Amounts, starts: Columns, slots: Amounts, mem: Amounts
) -> tuple[Scores, Amounts]:
    """Each host's least loss of worth, and what is free on the GPU that gives it."""
    usable = np.add.reduceat(worth.usable[free], starts)
    before = worth.of(usable, slots, mem)
    slots, mem = np.maximum(slots - bite.slots, 0), np.maximum(mem - bite.mem, 0)
    if not 0 < bite.gpus < PARTS_PER_GPU:
        left = np.maximum(usable - worth.usable[-1] * (bite.gpus // PARTS_PER_GPU), 0)
        return np.rint(before - worth.of(left, slots, mem)), np.full(starts.size, PARTS_PER_GPU)
    owners = starts.searchsorted(np.arange(free.size), side="right") - 1
    choices = np.unique((owners * (PARTS_PER_GPU + 1) + free)[free >= bite.gpus])
    host, had = np.divmod(choices, PARTS_PER_GPU + 1)
    left = usable[host] - worth.usable[had] + worth.usable[had - bite.gpus]
    losses = np.rint(before[host] - worth.of(left, slots[host], mem[host]))
    ranked = np.lexsort([had, losses, host])
    best = ranked[host.searchsorted(np.arange(starts.size))]
    return losses[best], had[best]
