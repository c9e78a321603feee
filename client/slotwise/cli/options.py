"""The arguments that several commands share: ids of tasks, and filters."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import typer

from slotwise.client import SlotwiseError, task_filter
from slotwise.client.following import canonical_id
from slotwise.client.retries import is_transient
from slotwise.common.errors import InputError
from slotwise.terminal.output import say
from slotwise.v1.tasks_pb2 import TaskFilter

Result = TypeVar("Result")

IdArgument = Annotated[str, typer.Argument(metavar="ID", help="Such as 12, or 12[7].")]
IdsArgument = Annotated[
    list[str],
    typer.Argument(metavar="ID", help="Such as 12, or 12[7]; - reads them from stdin."),
]
AttemptOption = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Which attempt. The default is the latest.")
]


def expand_options(command: Callable[..., None]) -> Callable[..., None]:
    """Turns the fields of the command's first parameter, a dataclass, into its options."""
    first, *own = inspect.signature(command).parameters.values()
    shared = inspect.signature(first.annotation).parameters

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        fields = {name: values.pop(name) for name in shared.keys() & values.keys()}
        command(first.annotation(**fields), **values)

    parameters = [one.replace(kind=one.KEYWORD_ONLY) for one in (*shared.values(), *own)]
    expanded.__dict__["__signature__"] = inspect.Signature(parameters)
    expanded.__annotations__ = {one.name: one.annotation for one in parameters}
    return expanded


def read_ids(arguments: list[str]) -> list[str]:
    """The ids that were given, all checked before any is acted on."""
    words = [
        word for one in arguments for word in (sys.stdin.read() if one == "-" else one).split()
    ]
    if not words and "-" not in arguments:
        raise InputError("the task id is empty")
    return list(dict.fromkeys(map(canonical_id, words)))


def for_each_id(ids: list[str], act: Callable[[str], Result]) -> Iterator[tuple[str, Result]]:
    """Acts on each task, and gives its id with the result. A refusal does not stop the rest."""
    for task_id in ids:
        try:
            yield task_id, act(task_id)
        except SlotwiseError as error:
            if len(ids) == 1 or is_transient(error):
                raise
            say(f"error: task {task_id}: {error}")


@dataclass(frozen=True)
class Filters:
    state: Annotated[
        list[str] | None,
        typer.Option("--state", "-s", metavar="STATE", help="Such as running, or pending,failed."),
    ] = None
    user: Annotated[str | None, typer.Option("--user", "-u", metavar="USER", help="Whose.")] = None
    queue: Annotated[
        str | None, typer.Option("--queue", "-q", metavar="QUEUE", help="In this queue.")
    ] = None
    namespace: Annotated[str | None, typer.Option(metavar="NAME", help="In this namespace.")] = None
    pool: Annotated[str | None, typer.Option(metavar="NAME", help="In this pool.")] = None
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="With this name.")] = (
        None
    )
    tag: Annotated[
        list[str] | None, typer.Option("--tag", metavar="TAG", help="With every tag given.")
    ] = None

    def __post_init__(self) -> None:
        # An unset shell variable must not turn a filter into one that matches everything.
        for option, value in vars(self).items():
            if value == "":
                raise InputError(f"--{option}: it is empty")

    def any_given(self) -> bool:
        return self != Filters()

    def message(self, array: str = "") -> TaskFilter:
        return task_filter(
            states=[state for states in self.state or () for state in states.split(",")],
            user=self.user or "",
            queue=self.queue or "",
            namespace=self.namespace or "",
            pool=self.pool or "",
            name=self.name or "",
            tags=self.tag or (),
            array=array,
        )
