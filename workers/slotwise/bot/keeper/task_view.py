"""A read-only `Task` for keepers, which would be several times larger if they loaded protobuf.

The bot sends whatever fields the task has, so a keeper's code reads a new option as `task.option`
with no other change. See `keeper_control/task_fields.py` for the sending side.
"""

from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from google.protobuf.duration_pb2 import Duration

    from slotwise.v1.task_pb2 import Task


class _MessageView:
    def __init__(self, fields: dict[str, Any], defaults: dict[str, Any]) -> None:
        self._fields = fields
        self._defaults = defaults

    def HasField(self, name: str) -> bool:
        return name in self._fields

    def __getattr__(self, name: str) -> Any:
        """Reads a field the first time. From then on it is an ordinary attribute."""
        setattr(self, name, value := self._read(name))
        return value

    def _read(self, name: str) -> Any:
        default = self._defaults[name]
        # Only a field that holds messages has a default that is not empty.
        if not default:
            return self._fields.get(name, default)
        if isinstance(default, list):
            return [_MessageView(one, *default) for one in self._fields.get(name, ())]
        return _MessageView(self._fields.get(name, {}), default)


def view_task(fields: dict[str, Any], defaults: dict[str, Any]) -> "Task":
    """The view has a task's fields and `HasField`, and none of its other methods."""
    return cast("Task", _MessageView(fields, defaults))


def seconds(duration: "Duration") -> float:
    return duration.seconds + duration.nanos / 1e9
