"""A spec is a task as it was submitted. It never changes, so it is read once and cached."""

import asyncio
import zlib
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from slotwise.common.arrays import ArraySpec, is_slow_to_parse, parse_array
from slotwise.db.bulk import integers
from slotwise.db.database import Database, SqlConnection
from slotwise.db.statements import Query
from slotwise.tasks.store.abridging import (
    SMALL_BYTES,
    outline_of,
    summary_of,
    without_private_fields,
)
from slotwise.v1.task_pb2 import Task

_SHARDS = 16
_BRIEF_CACHE_BYTES = 80 * 2**20
_LARGE_CACHE_BYTES = 24 * 2**20
_OVERHEAD_BYTES = 2000


class Detail(IntEnum):
    """How much of a large task a spec holds. A small task is always whole."""

    SUMMARY = 0
    """Enough to list, watch or cancel it."""
    OUTLINE = 1
    """Enough for every transition."""
    WHOLE = 2


class _StoredSpec(NamedTuple):
    id: int
    body: bytes
    detail: int
    shards: list[int] | None


def _select(body: str, detail: str) -> Query[_StoredSpec]:
    columns = f"id, {body} AS body, {detail} AS detail, shards"
    return Query(_StoredSpec, f"SELECT {columns} FROM task WHERE id = ANY(%(ids)s::bigint[])")


# A task that has no shorter form gives more detail than was asked for.
_IS_WHOLE = "(outline IS NULL)::int"
_SUMMARIES = _select("coalesce(summary, outline, spec)", f"(summary IS NULL)::int + {_IS_WHOLE}")
_OUTLINES = _select("coalesce(outline, spec)", f"1 + {_IS_WHOLE}")
_WHOLES = _select("spec", "2")
_QUERIES = {Detail.SUMMARY: _SUMMARIES, Detail.OUTLINE: _OUTLINES, Detail.WHOLE: _WHOLES}


class Spec:
    """A submission with its defaults filled in, and its `id`, `user` and `create_time`."""

    def __init__(
        self,
        task: Task,
        size_bytes: int,
        detail: Detail = Detail.WHOLE,
        shards: list[int] | None = None,
    ) -> None:
        self.task = task
        self.size_bytes = size_bytes
        self.detail = detail
        self._shards = shards
        self.prototype: Spec | None = None
        """The options that it has in common with other tasks, if that was noticed at admission."""

    @cached_property
    def array(self) -> ArraySpec | None:
        if not self.task.array:
            return None
        assert self.detail > Detail.SUMMARY
        return parse_array(self.task.array)

    @cached_property
    def public(self) -> Task:
        """The task without the fields that only its owner may see."""
        return without_private_fields(self.task)

    def shard(self, slice_index: int) -> int:
        if self._shards:
            return self._shards[slice_index]
        dimensions = sorted(self.task.slices[slice_index].dimensions)
        return zlib.crc32("\n".join(dimensions).encode()) % _SHARDS

    def shorter_forms(self) -> dict[str, object]:
        """The columns of the `task` table that a large task fills."""
        if self.size_bytes <= SMALL_BYTES:
            return {}
        outline = outline_of(self.task)
        columns: dict[str, object] = {"outline": outline.SerializeToString()}
        if outline.ByteSize() > SMALL_BYTES:
            columns["summary"] = summary_of(outline).SerializeToString()
            columns["shards"] = [self.shard(index) for index in range(len(outline.slices))]
        return columns


class _Newest:
    """The specs that were added last, up to a size."""

    def __init__(self, room_bytes: int) -> None:
        self.specs: OrderedDict[Hashable, Spec] = OrderedDict()
        self._room_bytes = room_bytes

    def add(self, key: Hashable, spec: Spec) -> None:
        if key in self.specs:
            return
        self.specs[key] = spec
        self._room_bytes -= spec.size_bytes + _OVERHEAD_BYTES
        while self._room_bytes < 0:
            self._room_bytes += self.specs.popitem(last=False)[1].size_bytes + _OVERHEAD_BYTES


class SpecCache:
    """A cache of the newest specs, since tasks mostly run in the order they came.

    Large specs have a budget of their own, so that they never push out the small ones.
    """

    def __init__(self) -> None:
        self._briefest = _Newest(_BRIEF_CACHE_BYTES)
        self._large = _Newest(_LARGE_CACHE_BYTES)

    def add(self, number: int, spec: Spec) -> None:
        if spec.size_bytes <= SMALL_BYTES or spec.detail is Detail.SUMMARY:
            self._briefest.add(number, spec)
        else:
            self._large.add((number, spec.detail), spec)

    def _get(self, number: int, detail: Detail) -> Spec | None:
        spec = self._briefest.specs.get(number)
        return spec if spec and spec.detail >= detail else self._large.specs.get((number, detail))

    def cached(self, numbers: Iterable[int], detail: Detail) -> dict[int, Spec]:
        return {number: spec for number in numbers if (spec := self._get(number, detail))}

    async def load(
        self,
        source: Database | SqlConnection,
        numbers: Iterable[int],
        detail: Detail = Detail.OUTLINE,
    ) -> dict[int, Spec]:
        """The spec of each number that is a task."""
        wanted = set(numbers)
        found = self.cached(wanted, detail)
        if len(found) < len(wanted):
            for one in await source.fetch(_QUERIES[detail], ids=integers(wanted - found.keys())):
                spec = Spec(
                    Task.FromString(one.body), len(one.body), Detail(one.detail), one.shards
                )
                if detail is Detail.OUTLINE and is_slow_to_parse(spec.task.array):
                    # It would otherwise hold up the event loop when it is first used.
                    spec.array = await asyncio.to_thread(parse_array, spec.task.array)
                found[one.id] = spec
                self.add(one.id, spec)
        return found
