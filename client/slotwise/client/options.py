"""The types of task options. Each knows how its value is typed, stored and shown.

`TaskSpec` declares every option with one of these.
"""

import dataclasses
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, ClassVar

from slotwise.client.following import canonical_id
from slotwise.common.defaults import DEFAULT_GRACE_SECONDS
from slotwise.common.errors import InputError, quoted
from slotwise.common.moments import parse_future
from slotwise.common.signals import signal_name
from slotwise.common.units import (
    format_duration,
    format_mebibytes,
    parse_duration,
    parse_mebibytes,
    parse_task_gpus,
)
from slotwise.v1.task_pb2 import Dependency

PathLike = str | os.PathLike[str]

_TASK_ID = re.compile(r"[0-9]+(\[[0-9]+\])?")
_SIGNAL_AND_TIMES = r"(\s*(?:SIG)?RTMIN\+[0-9]+\s*|[^@+]+)(?:@([^@+]+))?(?:\+([^@+]+))?"
_DEFAULT_WARNING_SECONDS = 60
_MAX_NUMBER = 2**31 - 1


class Option:
    """One option of a task. Its name is its key in task files and its field in `TaskSpec`.

    `flags` are for the command line, and default to the name with dashes. `field` is in the API's
    message, and defaults to the name. With a `label`, `slotwise show` gives the option a line.
    """

    typed_as: ClassVar[type] = str
    """What the command line and task files give: `bool`, `int`, `str`, `list` or `dict`."""

    def __init__(
        self,
        panel: str | None,
        metavar: str | None,
        help: str,
        *,
        flags: str = "",
        field: str = "",
        label: str = "",
    ) -> None:
        self.panel, self.metavar, self.help = panel, metavar, help
        self.flags, self.field, self.label = flags.split(), field, label

    def named(self, name: str, default: object = None) -> "Option":
        self.name, self.default = name, default
        self.flags = self.flags or [f"--{name.replace('_', '-')}"]
        self.field = self.field or name
        return self

    def from_command_line(self, given: Any) -> Any:
        """The value for `TaskSpec`. An option that may be repeated is given a list."""
        return given

    def store(self, message: Any, value: Any) -> None:
        """Writes a value into the message. Raises `InputError` for a bad one."""
        setattr(message, self.field, value)

    def show(self, message: Any) -> object:
        """The stored value as people read it, or None if it is unset."""
        return getattr(message, self.field) or None

    def _texts(self, value: Any) -> Sequence[str]:
        """One text or several, as a list. Protobuf's own complaint would name no field."""
        parts = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        return check_texts(list(parts), self.name)


class Text(Option):
    def store(self, message: Any, value: Any) -> None:
        setattr(message, self.field, *check_texts([value], self.name))


class Switch(Option):
    """A flag that takes no value. `shown` is what `slotwise show` says when it is on."""

    typed_as = bool

    def __init__(self, panel: str | None, help: str, *, shown: str = "yes", **names: str) -> None:
        super().__init__(panel, None, help, **names)
        self._shown = shown

    def show(self, message: Any) -> object:
        return self._shown if getattr(message, self.field) else None


class Count(Option):
    typed_as = int

    def store(self, message: Any, value: int) -> None:
        setattr(message, self.field, whole_number(value))


class Duration(Option):
    def store(self, message: Any, value: str | float | timedelta) -> None:
        store_duration(getattr(message, self.field), value)

    def show(self, message: Any) -> object:
        seconds = getattr(message, self.field).ToTimedelta().total_seconds()
        return format_duration(seconds) if seconds else None


class Grace(Duration):
    """Every stored task has a grace, so only an unusual one is shown."""

    def show(self, message: Any) -> object:
        seconds = message.grace.ToTimedelta().total_seconds()
        is_usual = seconds == DEFAULT_GRACE_SECONDS or not message.HasField("grace")
        return None if is_usual else format_duration(seconds)


class Begin(Option):
    """A time, or a delay. A delay is sent as it is, so that it counts on the farm's clock."""

    def store(self, message: Any, value: str | datetime | timedelta) -> None:
        if not isinstance(value, datetime | timedelta):
            value = parse_future(check_texts([value], self.name)[0], datetime.now().astimezone())
        if isinstance(value, timedelta):
            store_duration(message.begin_after, max(value, timedelta()))
        else:
            message.begin_time.FromDatetime(value.astimezone())

    def show(self, message: Any) -> object:
        if message.HasField("begin_after"):
            return f"+{format_duration(message.begin_after.ToSeconds())}"
        if message.HasField("begin_time"):
            return f"{message.begin_time.ToDatetime(UTC).astimezone():%Y-%m-%d %H:%M:%S}"
        return None


class WarningSignal(Option):
    """A signal and its time, as `[all:][limit:]NAME[@BEFORE][+OVERTIME]`."""

    def store(self, message: Any, value: str) -> None:
        *words, rest = check_texts([value], self.name)[0].split(":")
        scopes = {word.strip().lower() for word in words}
        match = re.fullmatch(_SIGNAL_AND_TIMES, rest, re.IGNORECASE)
        if not match or not scopes <= {"all", "limit"}:
            raise InputError(f"{quoted(value)} is not a warning like USR1@2m or all:USR1@2m")
        name, before, overtime = match.groups()
        warning = getattr(message, self.field)
        warning.name = signal_name(name)
        warning.all_processes, warning.time_limit_only = "all" in scopes, "limit" in scopes
        store_duration(warning.before, before or (0 if overtime else _DEFAULT_WARNING_SECONDS))
        if overtime:
            store_duration(warning.overtime, overtime)

    def show(self, message: Any) -> object:
        if not message.HasField(self.field):
            return None
        warning = getattr(message, self.field)
        before, overtime = (
            format_duration(length.ToMilliseconds() / 1000)
            for length in (warning.before, warning.overtime)
        )
        scopes = "all:" * warning.all_processes + "limit:" * warning.time_limit_only
        return f"{scopes}{warning.name}@{before}" + f"+{overtime}" * warning.HasField("overtime")


class Size(Option):
    """An amount of memory or disk, which is stored in MiB."""

    def store(self, message: Any, value: int | str) -> None:
        setattr(message, self.field, parse_mebibytes(str(value)))

    def show(self, message: Any) -> object:
        mebibytes = getattr(message, self.field)
        return format_mebibytes(mebibytes) if mebibytes else None


class Choice(Option):
    """A value of the field's enum, by its name in any letter case."""

    def store(self, message: Any, value: str) -> None:
        setattr(message, self.field, self._number(message, value))

    def show(self, message: Any) -> object:
        return self._name(message, getattr(message, self.field))

    def _number(self, message: Any, name: str) -> int:
        values = message.DESCRIPTOR.fields_by_name[self.field].enum_type.values
        numbers: dict[str, int] = {one.name.lower(): one.number for one in values if one.number}
        if name.strip().lower() not in numbers:
            raise InputError(f"write {' or '.join(numbers)}, not {quoted(name)}")
        return numbers[name.strip().lower()]

    def _name(self, message: Any, number: int) -> str | None:
        values = message.DESCRIPTOR.fields_by_name[self.field].enum_type.values_by_number
        return values[number].name.lower() if number and number in values else None


class Choices(Choice):
    """Several values of the field's enum, as a list or with commas between them."""

    typed_as = list

    def store(self, message: Any, value: Any) -> None:
        names = ",".join(self._texts(value)).split(",") if value else []
        getattr(message, self.field).extend(sorted({self._number(message, one) for one in names}))

    def show(self, message: Any) -> object:
        return ", ".join(self._name(message, one) or "?" for one in getattr(message, self.field))


class Texts(Option):
    """One text or a list of them. Those from a file and from the command line add up."""

    typed_as = list

    def store(self, message: Any, value: Any) -> None:
        getattr(message, self.field).extend(self._texts(value or ()))

    def show(self, message: Any) -> object:
        return ", ".join(getattr(message, self.field))


class Endings(Texts):
    """Ways for an attempt to go wrong, as a list or with commas between them."""

    _FIELDS: ClassVar = {"lost": "lost", "timeout": "timeout", "exit": "any_exit"}

    def store(self, message: Any, value: Any) -> None:
        endings = getattr(message, self.field)
        for text in ",".join(self._texts(value)).split(",") if value else ():
            word = text.strip().lower()
            if word in self._FIELDS:
                setattr(endings, self._FIELDS[word], True)
            elif (code := re.fullmatch(r"exit\s*=\s*([0-9]{1,3})", word)) and 0 < int(
                code[1]
            ) < 256:
                endings.exit_codes[:] = sorted({*endings.exit_codes, int(code[1])})
            else:
                raise InputError(
                    f"write lost, timeout, exit or exit=N with N from 1 to 255, not {quoted(text)}"
                )

    def show(self, message: Any) -> object:
        endings = getattr(message, self.field)
        words = [word for word, field in self._FIELDS.items() if getattr(endings, field)]
        return ", ".join([*words, *(f"exit={code}" for code in endings.exit_codes)])


class Variables(Option):
    """Values by name. On the command line, a bare name takes its value from the environment."""

    typed_as = dict

    def from_command_line(self, given: list[str]) -> dict[str, str]:
        variables = {}
        for key, equals, value in (setting.partition("=") for setting in given):
            if not equals and key not in os.environ:
                raise InputError(f"{self.flags[0]}: {quoted(key)} is not set here; write KEY=VALUE")
            variables[key] = value if equals else os.environ[key]
        return variables

    def store(self, message: Any, value: Mapping[str, str]) -> None:
        check_texts([*value, *value.values()], self.name)
        getattr(message, self.field).update(value)


class Export(Option):
    """Which of the submitter's variables go along. `to_message` adds them."""

    def store(self, message: Any, value: str) -> None:
        if check_texts([value], self.name)[0].strip().lower() not in ("all", "none"):
            raise InputError(f"write all or none, not {quoted(value)}")


class Indexes(Text):
    """An array's indexes. An unset shell variable must not turn an array into one task."""

    def from_command_line(self, given: str) -> str:
        if not given:
            raise InputError(f"{self.flags[0]}: it is empty")
        return given


class SlotRange(Option):
    def store(self, message: Any, value: int | str) -> None:
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:,\s*([0-9]{1,9})\s*)?", str(value))
        if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
            raise InputError(f"{quoted(value)} is not a count like 4, or a range like 2,8")
        message.slots, message.max_slots = int(match[1]), int(match[2] or 0)


class Requests(Texts):
    """Resource requests, which are merged into one."""

    def store(self, message: Any, value: Any) -> None:
        _store_merged(message, self._texts(value or ()))


def _store_merged(message: Any, requests: Sequence[str]) -> None:
    if len(requests) > 1:
        # The grammar takes longer to load than a whole submit, so only a merge pays for it.
        from slotwise.request.parser import merge_requests

        message.request = merge_requests(requests)
    elif requests:
        message.request = requests[0]


class Gpus(Option):
    """A number of GPUs, which is added to the request that is already stored."""

    def store(self, message: Any, value: Any) -> None:
        usage = f"rusage[gpu={parse_task_gpus(str(value))}]"
        _store_merged(message, [*filter(None, [message.request]), usage])


class Pairs(Texts):
    """Texts of the form `KEY=VALUE`, which may also be given as a mapping."""

    def store(self, message: Any, value: Any) -> None:
        if isinstance(value, Mapping):
            value = [f"{key}={one}" for key, one in value.items()]
        super().store(message, value)


class Dependencies(Texts):
    """Tasks to wait for, by id or by their names in a graph."""

    def __init__(
        self,
        panel: str,
        condition: Dependency.Condition.ValueType,
        help: str,
        *,
        group: int = 0,
        paired: bool = False,
        passes_files: bool = False,
    ) -> None:
        super().__init__(panel, "ID", help, field="after")
        self._kind = {
            "condition": condition,
            "group": group,
            "paired": paired,
            "passes_files": passes_files,
        }

    def from_command_line(self, given: list[str]) -> list[str]:
        # A failed `$(slotwise submit ...)` gives an empty value, which stays to be refused.
        return [
            canonical_id(one) for ids in given for one in ids.replace(",", " ").split() or [ids]
        ]

    def store(self, message: Any, value: Any) -> None:
        for target in self._texts(value):
            key = "id" if is_task_id(target) else "name"
            message.after.add(**self._kind, **{key: target})

    def gives(self, dependency: Dependency) -> bool:
        """Whether that dependency is of this option's kind."""
        return all(getattr(dependency, name) == value for name, value in self._kind.items())


class Sources(Dependencies):
    """Tasks to wait for, whose collected files then join the inputs."""

    def __init__(self, panel: str, help: str) -> None:
        super().__init__(panel, Dependency.SUCCESS, help, passes_files=True)
        self.label = "Inputs from"

    def show(self, message: Any) -> object:
        return ", ".join(one.id or one.name for one in message.after if one.passes_files)


class NamedPaths(Variables):
    """Paths in the scratch directory, by name."""

    def from_command_line(self, given: list[str]) -> dict[str, str]:
        paths: dict[str, str] = {}
        for text in given:
            name, _, path = (part.strip() for part in text.partition("="))
            if not (name and path):
                raise InputError(f"{self.flags[0]}: write NAME=PATH, not {quoted(text)}")
            if paths.setdefault(name, path) != path:
                raise InputError(f"{self.flags[0]}: {quoted(name)} is given two paths")
        return paths

    def store(self, message: Any, value: Mapping[str, PathLike]) -> None:
        if not isinstance(value, Mapping):
            raise InputError(f"{self.name} takes a mapping of names to paths, not {value!r:.60}")
        super().store(message, {name: os.fspath(path) for name, path in value.items()})

    def show(self, message: Any) -> object:
        return ", ".join(map("=".join, sorted(getattr(message, self.field).items())))


class ScratchPath(Option):
    """A file or folder in the scratch directory."""

    def store(self, message: Any, value: PathLike) -> None:
        setattr(message, self.field, os.fspath(value))


class Directory(Option):
    """A directory on the bot. A relative one starts from where the task is submitted."""

    def store(self, message: Any, value: str | os.PathLike[str]) -> None:
        setattr(message, self.field, os.path.normpath(os.path.join(message.submit_dir, value)))


class StreamPath(Option):
    """A file on the bot that a stream is also written to."""

    def store(self, message: Any, value: str | os.PathLike[str]) -> None:
        getattr(message, self.field).path = os.fspath(value)

    def show(self, message: Any) -> object:
        return getattr(message, self.field).path


class Deferred(Texts):
    """A list that needs the other options or the server, so other code puts it in the message."""

    def store(self, message: Any, value: Any) -> None:
        pass


def declared_options(spec: type) -> dict[str, Option]:
    """The options that annotate a dataclass's fields, by name."""
    return {
        field.name: option.named(field.name, field.default)
        for field in dataclasses.fields(spec)
        for option in getattr(field.type, "__metadata__", ())
    }


def check_texts(parts: Sequence[str], name: str) -> Sequence[str]:
    for part in parts:
        if not isinstance(part, str):
            raise InputError(f"{name} takes text, not {part!r:.60}; pass it to str()")
    return parts


def store_duration(duration: Any, value: str | float | timedelta) -> None:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    seconds = parse_duration(seconds if isinstance(seconds, str) else f"{seconds:f}")
    duration.FromNanoseconds(round(seconds * 1e9))


def whole_number(number: int) -> int:
    if not 0 <= number <= _MAX_NUMBER:
        raise InputError(f"{quoted(number)} is {'negative' if number < 0 else 'too large'}")
    return number


def is_task_id(text: str) -> bool:
    return _TASK_ID.fullmatch(text) is not None
