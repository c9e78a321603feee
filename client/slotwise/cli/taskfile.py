"""`--file`: one task, or a graph of named tasks, in YAML or JSON."""

import graphlib
from collections import Counter
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    RootModel,
    create_model,
    model_validator,
)

from slotwise.client import SliceSpec, TaskSpec
from slotwise.client.options import Dependencies, Option, Pairs, is_task_id
from slotwise.client.specs import OPTIONS, SLICE_OPTIONS, to_message
from slotwise.common.errors import FieldError, InputError, did_you_mean, naming, quoted
from slotwise.common.yamlfile import MAX_FILE_BYTES, Document, Path, load_yaml
from slotwise.terminal.textfiles import file_name, read_text, split_command

_DEPENDENCY_KEYS = [name for name, option in OPTIONS.items() if isinstance(option, Dependencies)]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _words(value: Any) -> Any:
    return split_command(value) if isinstance(value, str) else value


def _pairs(value: Any) -> Any:
    if isinstance(value, dict) and all(isinstance(one, str) for one in value.values()):
        return [f"{key}={one}" for key, one in value.items()]
    return _listed(value)


def _key(option: Option) -> tuple[Any, None]:
    """The type and default of an option's key, as pydantic takes them."""
    if option.typed_as is list:
        as_list = BeforeValidator(_pairs if isinstance(option, Pairs) else _listed)
        return Annotated[list[str], as_list], None
    return dict[str, str] if option.typed_as is dict else option.typed_as, None


class _Keys(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = cls.model_fields
        return {key: value for key, value in data.items() if value is not None or key not in known}


_SLICE_KEYS: dict[str, Any] = {name: _key(option) for name, option in SLICE_OPTIONS.items()}
_Slice: Any = create_model("_Slice", __base__=_Keys, **_SLICE_KEYS)
_TASK_KEYS: dict[str, Any] = {
    "command": (Annotated[list[str], BeforeValidator(_words)], None),
    **{name: _key(option) for name, option in OPTIONS.items()},
    "slices": (list[_Slice], None),
}
_Task: Any = create_model("_Task", __base__=_Keys, **_TASK_KEYS)


class _Graph(_Keys):
    defaults: _Task = _Task()
    tasks: list[_Task]


class _NamedGraph(_Keys):
    defaults: _Task = _Task()
    tasks: dict[str, _Task]


def read_task_file(path: str, overrides: dict[str, Any]) -> list[TaskSpec]:
    """The file's tasks. `overrides`, from the command line, apply to every one."""
    text = read_text(path, MAX_FILE_BYTES)
    with naming(file_name(path)):
        document = load_yaml(text)
        defaults, tasks = _tasks_by_place(document)
        specs = {
            place: _spec(document, place, [_fields(defaults), fields, overrides])
            for place, fields in tasks.items()
        }
        _check_graph(document, specs)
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
    fields: dict[str, Any] = task.model_dump(exclude_unset=True)
    if "slices" in fields:
        fields["slices"] = [SliceSpec(**one) for one in fields["slices"]]
    return fields


def _spec(document: Document, place: Path, layers: list[dict[str, Any]]) -> TaskSpec:
    fields: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            if isinstance(value, dict):
                value = fields.get(key, {}) | value
            elif isinstance(value, list) and key not in ("command", "slices"):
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
