"""What the leader remembers of ended reservations, so that a create need not ask the database."""

from collections.abc import Iterable

MAX_LISTED = 50_000
_SETTLED_PER_GENERATION = 20_000


class EndedIds:
    """The ids that may have a row in `ended_reservation`, and the latest of those with none."""

    def __init__(self) -> None:
        self._listed: dict[str, int] = {}
        """When each row was written."""
        self._unlisted_ms: int | None = None
        """When the newest row that is not listed was written, if there is any such row."""
        self._settled: set[str] = set()
        self._settled_earlier: set[str] = set()

    def note_stored(self, ids: Iterable[str], now_ms: int) -> None:
        """Lists new rows. Past `MAX_LISTED`, any id may have a row until these are deleted."""
        self._listed |= dict.fromkeys(ids, now_ms)
        if len(self._listed) > MAX_LISTED:
            self._listed, self._unlisted_ms = {}, now_ms

    def note_deleted(self, before_ms: int) -> None:
        """Takes in that all the rows from before that time are gone."""
        self._listed = {one: at_ms for one, at_ms in self._listed.items() if at_ms >= before_ms}
        if self._unlisted_ms is not None and self._unlisted_ms < before_ms:
            self._unlisted_ms = None

    def maybe_stored(self, ids: Iterable[str]) -> Iterable[str]:
        return self._listed.keys() & ids if self._unlisted_ms is None else ids

    def note_settled(self, reservation_id: str) -> None:
        if len(self._settled) >= _SETTLED_PER_GENERATION:
            self._settled_earlier, self._settled = self._settled, set()
        self._settled.add(reservation_id)

    def was_settled(self, reservation_id: str) -> bool:
        """Whether it ended lately and left no row. Forgetting that costs only a refused claim."""
        return reservation_id in self._settled or reservation_id in self._settled_earlier
