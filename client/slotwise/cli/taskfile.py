"""`--file`: one task, or a graph of named tasks, in YAML or JSON."""

import graphlib
from collections import Counter
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, RootModel, model_validator

from slotwise.client import SliceSpec, TaskSpec
from slotwise.client.specs import is_task_id, to_message
from slotwise.common.errors import FieldError, InputError, did_you_mean, quoted
from slotwise.common.yamlfile import MAX_FILE_BYTES, Document, Path, load_yaml
from slotwise.terminal.textfiles import file_name, read_text, split_command

_DEPENDENCY_KEYS = ("after", "after_any", "after_failure")
_ADDED_UP = ("tags", "request", "dimensions", "inputs", "collect", *_DEPENDENCY_KEYS)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _words(value: Any) -> Any:
    return split_command(value) if isinstance(value, str) else value


def _pairs(value: Any) -> Any:
    if isinstance(value, dict) and all(isinstance(one, str) for one in value.values()):
        return [f"{key}={one}" for key, one in value.items()]
    return _listed(value)


Strings = Annotated[list[str], BeforeValidator(_listed)]


class _Keys(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = cls.model_fields
        return {key: value for key, value in data.items() if value is not None or key not in known}


class _Slice(_Keys):
    slots: str | None = None
    request: Strings = []
    dimensions: Annotated[list[str], BeforeValidator(_pairs)] = []
    expire: str | None = None
    wait_for_capacity: bool | None = None


class _Task(_Slice):
    command: Annotated[list[str], BeforeValidator(_words)] = []
    name: str = ""
    tags: Strings = []
    env: dict[str, str] = {}
    cwd: str = ""
    pool: str = ""
    namespace: str = ""
    queue: str = ""
    priority: int | None = None
    time_limit: str | None = None
    grace: str | None = None
    retries: int = 0
    no_rerun: bool = False
    array: str = ""
    launch: str = ""
    mem_limit: str | None = None
    exclusive: bool = False
    hold: bool = False
    slices: list[_Slice] = []
    after: Strings = []
    after_any: Strings = []
    after_failure: Strings = []
    inputs: Strings = []
    collect: Strings = []
    output: str = ""
    error: str = ""
    merge_streams: bool = False


class _Graph(_Keys):
    defaults: _Task = _Task()
    tasks: list[_Task]


class _NamedGraph(_Keys):
    defaults: _Task = _Task()
    tasks: dict[str, _Task]


def read_task_file(path: str, overrides: dict[str, Any]) -> list[TaskSpec]:
    """`overrides`, from the command line, apply to every task."""
    text = read_text(path, MAX_FILE_BYTES)
    try:
        document = load_yaml(text)
        defaults, tasks = _tasks_by_place(document)
        specs = {
            place: _spec(document, place, [_fields(defaults), fields, overrides])
            for place, fields in tasks.items()
        }
        _check_graph(document, specs)
    except InputError as error:
        raise InputError(f"{file_name(path)}: {error}") from None
    return list(specs.values())


def _tasks_by_place(document: Document) -> tuple[_Task, dict[Path, dict[str, Any]]]:
    data = document.data
    if isinstance(data, list):
        listed = document.validate(RootModel[list[_Task]]).root
        return _Task(), {(at,): _fields(task) for at, task in enumerate(listed)}
    if not isinstance(data, dict) or not data.keys() & {"tasks", "defaults"}:
        return _Task(), {(): _fields(document.validate(_Task))}
    if isinstance(data.get("tasks"), dict):
        named = document.validate(_NamedGraph)
        return named.defaults, {
            ("tasks", name): {"name": name} | _fields(task) for name, task in named.tasks.items()
        }
    graph = document.validate(_Graph)
    return graph.defaults, {("tasks", at): _fields(task) for at, task in enumerate(graph.tasks)}


def _fields(task: _Task) -> dict[str, Any]:
    fields = task.model_dump(exclude_unset=True)
    if "slices" in fields:
        fields["slices"] = [SliceSpec(**one) for one in fields["slices"]]
    return fields


def _spec(document: Document, place: Path, layers: list[dict[str, Any]]) -> TaskSpec:
    fields: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            if key == "env":
                value = fields.get(key, {}) | value
            elif key in _ADDED_UP:
                value = fields.get(key, []) + value
            fields[key] = value
    if not fields.get("command"):
        raise document.error("a task needs a command", place)
    spec = TaskSpec(**fields)
    try:
        to_message(spec)
    except FieldError as error:
        is_own = error.path[0] in layers[1]
        raise document.error(
            str(error), (*(place if is_own else ["defaults"]), *error.path)
        ) from None
    return spec


def _check_graph(document: Document, specs: dict[Path, TaskSpec]) -> None:
    if not specs:
        raise InputError("the file has no tasks")
    names = Counter(spec.name for spec in specs.values())
    needs: dict[str, set[str]] = {}
    for place, spec in specs.items():
        for key in _DEPENDENCY_KEYS:
            for target in getattr(spec, key):
                if problem := _target_problem(target, names):
                    raise document.error(problem, (*place, key))
                needs.setdefault(spec.name, set()).add(target)
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        place = next(place for place, spec in specs.items() if spec.name == cycle[0])
        shown = " after ".join(map(quoted, cycle[:8])) + (" ..." if len(cycle) > 8 else "")
        raise document.error(f"the dependencies form a cycle: {shown}", place) from None


def _target_problem(target: str, names: Counter[str]) -> str:
    if is_task_id(target):
        return (
            f"{quoted(target)} is both an id and a name; rename the task" if names[target] else ""
        )
    if not target or not names[target]:
        return f"no task in the file is named {quoted(target)}{did_you_mean(target, names)}"
    return f"{names[target]} tasks are named {quoted(target)}" if names[target] > 1 else ""
