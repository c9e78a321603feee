"""An open relay, for code that has no event loop."""

from collections.abc import Callable, Coroutine, Iterator
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from slotwise.client.tasks import Output

if TYPE_CHECKING:
    from slotwise.client.relays.relay import AsyncRelay

Result = TypeVar("Result")


class Relay:
    """The blocking twin of `AsyncRelay`. One thread may write to it while another reads."""

    def __init__(self, relay: "AsyncRelay", run: Callable[[Coroutine[Any, Any, Any]], Any]) -> None:
        self._relay = relay
        self._run_on_loop = run

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Output]:
        return iter(self.read, None)

    def read(self) -> Output | None:
        return self._run(self._relay.read())

    def write(self, data: bytes) -> bool:
        return self._run(self._relay.write(data))

    def end_input(self) -> None:
        self._run(self._relay.end_input())

    def resize(self, rows: int, columns: int) -> None:
        self._run(self._relay.resize(rows, columns))

    def wait(self) -> int | None:
        return self._run(self._relay.wait())

    def communicate(self, data: bytes = b"") -> tuple[bytes, bytes]:
        return self._run(self._relay.communicate(data))

    def close(self) -> None:
        self._run(self._relay.close())

    def _run(self, work: Coroutine[Any, Any, Result]) -> Result:
        return cast(Result, self._run_on_loop(work))
