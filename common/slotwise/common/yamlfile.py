"""Reads the YAML (or JSON) files that users write, within bounds, and names the line at fault.

Every scalar but null stays the text that was typed, so that `007`, `8.10` and `true` survive as
names, labels and commands. The pydantic model that the data is checked against converts the rest.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.reader import ReaderError

from slotwise.common.errors import FieldError, InputError, did_you_mean, printable, quoted

MAX_FILE_BYTES = 4 * 2**20
MAX_DEPTH = 32
MAX_ALIASED_VALUES = 1_000_000

Model = TypeVar("Model", bound=BaseModel)
Path = Sequence[str | int]


class _Node(NamedTuple):
    value: Any
    line: int
    children: dict[str | int, "_Node"]
    size: int = 1
    height: int = 0
    span: tuple[int, int] = (0, 0)
    """Where a scalar starts and ends in the text."""


@dataclass(frozen=True, slots=True)
class Document:
    _root: _Node

    @property
    def data(self) -> Any:
        """The file's content, as dicts, lists, strings and None."""
        return self._root.value

    def error(self, cause: str, path: Path) -> InputError:
        """An error that gives the line of the last key on `path` that the file has."""
        where = "".join(f"[{key}]" if isinstance(key, int) else f".{key[:60]}" for key in path)
        where = f"{printable(where).removeprefix('.')}: " if where else ""
        return InputError(f"line {self._line(path)}: {where}{cause}")

    def validate(self, model: type[Model]) -> Model:
        """Checks the data against a model. A validator's `FieldError` points deeper."""
        try:
            return model.model_validate({} if self.data is None else self.data)
        except ValidationError as error:
            # A misspelt key also makes the right one missing, so it is the better thing to report.
            first = min(
                error.errors(), key=lambda one: (one["type"] == "missing", self._line(_path(one)))
            )
            raise self.error(_cause(first, model), _path(first)) from None

    def span(self, path: Path) -> tuple[int, int]:
        """Where the scalar at `path` starts and ends in the text."""
        return self._last_on(path).span

    def _line(self, path: Path) -> int:
        return self._last_on(path).line

    def _last_on(self, path: Path) -> _Node:
        node = self._root
        for key in path:
            node = node.children.get(key, node)
        return node


def load_yaml(content: str | bytes, *, max_bytes: int = MAX_FILE_BYTES) -> Document:
    if len(content) > max_bytes:
        raise InputError(f"the file is over the limit of {max_bytes // 2**20} MiB")
    text = ""
    try:
        text = content.decode("utf-8-sig") if isinstance(content, bytes) else content
        return Document(_Builder(YAML(typ="safe", pure=True).parse(text)).document())
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line}: this is not UTF-8 text; save the file as UTF-8") from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"line {line}: a control character is not allowed here") from None
    except MarkedYAMLError as error:
        raise InputError(_syntax_message(error, text)) from None
    except InputError:
        raise
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:
        # The scanner raises these itself for escapes and %YAML versions that are out of range.
        raise InputError(f"this is not valid YAML: {quoted(error, 100)}") from None


def _syntax_message(error: MarkedYAMLError, text: str) -> str:
    line = error.problem_mark.line + 1
    problem = printable(str(error.problem))[:200]
    if "'\\t'" in problem:
        problem = "found a tab; use spaces"
    elif (pasted := text.rfind(":\N{NO-BREAK SPACE}", 0, error.problem_mark.index + 2)) >= 0:
        line, problem = text.count("\n", 0, pasted) + 1, "found a no-break space; use a plain one"
    elif error.context_mark and error.context_mark.line + 1 != line:
        problem += f", {error.context} from line {error.context_mark.line + 1}"
    return f"line {line}: this is not valid YAML: {problem}"


class _Builder:
    """Builds values from the parser's events, so that it can stop as soon as a bound is passed."""

    def __init__(self, stream: Iterator[Any]) -> None:
        self._events = stream
        self._anchors: dict[str, _Node] = {}
        self._aliased_values = 0

    def document(self) -> _Node:
        root = _Node(None, 1, {})
        for event in self._events:
            if isinstance(event, events.DocumentStartEvent):
                node = self._node(next(self._events), depth=0)
                if node.value is not None and root.value is not None:
                    raise InputError(f"line {node.line}: a file may hold only one YAML document")
                root = root if node.value is None else node
        return root

    def _node(self, event: Any, depth: int) -> _Node:
        line = event.start_mark.line + 1
        if isinstance(event, events.AliasEvent):
            return self._alias(event.anchor, line, depth)
        _check_depth(depth, line)
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise InputError(f"line {line}: put a value that starts with '!' in quotes")
        if isinstance(event, events.ScalarEvent):
            node = _Node(
                _scalar(event, line), line, {}, span=(event.start_mark.index, event.end_mark.index)
            )
        else:
            is_list = isinstance(event, events.SequenceStartEvent)
            children = self._items(depth + 1) if is_list else self._entries(depth + 1)
            values = {key: child.value for key, child in children.items()}
            size = 1 + sum(child.size for child in children.values())
            height = 1 + max((child.height for child in children.values()), default=0)
            node = _Node(list(values.values()) if is_list else values, line, children, size, height)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _alias(self, anchor: str, line: int, depth: int) -> _Node:
        if anchor not in self._anchors:
            raise InputError(f"line {line}: no anchor {quoted(anchor)} is complete above this")
        node = self._anchors[anchor]
        _check_depth(depth + node.height, line)
        self._aliased_values += node.size
        if self._aliased_values > MAX_ALIASED_VALUES:
            raise InputError(f"line {line}: aliases repeat over {MAX_ALIASED_VALUES:,} values")
        return node._replace(line=line)

    def _items(self, depth: int) -> dict[str | int, _Node]:
        items: dict[str | int, _Node] = {}
        while not isinstance(event := next(self._events), events.SequenceEndEvent):
            items[len(items)] = self._node(event, depth)
        return items

    def _entries(self, depth: int) -> dict[str | int, _Node]:
        entries: dict[str | int, _Node] = {}
        while not isinstance(event := next(self._events), events.MappingEndEvent):
            key = self._node(event, depth)
            if not isinstance(key.value, str):
                raise InputError(f"line {key.line}: a key must be a name")
            if key.value in entries:
                first = entries[key.value].line
                raise InputError(
                    f"line {key.line}: {quoted(key.value)} is already given on line {first}"
                )
            entries[key.value] = self._node(next(self._events), depth)._replace(line=key.line)
        return _merged(entries.pop("<<")) | entries if "<<" in entries else entries


def _check_depth(depth: int, line: int) -> None:
    if depth > MAX_DEPTH:
        raise InputError(f"line {line}: the file nests deeper than the limit of {MAX_DEPTH}")


def _scalar(event: Any, line: int) -> str | None:
    text: str = event.value
    if not event.style and event.tag is None and text in ("", "~", "null", "Null", "NULL"):
        return None
    try:
        # JSON writes a character beyond 16 bits as two escapes, which the parser leaves apart.
        return text.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeDecodeError:
        raise InputError(f"line {line}: an escape stands for half a character") from None


def _merged(node: _Node) -> dict[str | int, _Node]:
    """What `<<: *defaults` brings in. Of several mappings, the first wins."""
    entries: dict[str | int, _Node] = {}
    for source in node.children.values() if isinstance(node.value, list) else [node]:
        if not isinstance(source.value, dict):
            raise InputError(f"line {node.line}: '<<' takes a mapping or a list of them")
        entries = source.children | entries
    return entries


def _path(error: ErrorDetails) -> Path:
    raised = error.get("ctx", {}).get("error")
    deeper = raised.path if isinstance(raised, FieldError) else ()
    return (*(key for key in error["loc"] if key != "[key]"), *deeper)


def _cause(error: ErrorDetails, model: type[BaseModel]) -> str:
    match error["type"]:
        case "extra_forbidden":
            known = _keys_at(model, error["loc"][:-1])
            hint = did_you_mean(str(error["loc"][-1]), known)
            return "unknown key" + (hint or (f"; the keys are {', '.join(known)}" if known else ""))
        case "missing":
            return "this key is required"
        case "value_error":
            return str(error["ctx"]["error"])
        case "model_type" | "dict_type":
            expected = "should be keys with values"
        case "tuple_type" | "list_type":
            expected = "should be a list"
        case _:
            expected = re.sub(r"^(Input|String) |, unable to .*", "", error["msg"])
    given = error["input"]
    return expected + (f", not {quoted(given)}" if isinstance(given, str) else "")


def _keys_at(annotation: Any, path: Path) -> list[str]:
    """The keys of the model that `path` leads to, through fields, dicts, lists and unions."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        fields = annotation.model_fields
        if not path:
            return list(fields)
        field = fields.get(str(path[0]))
        return _keys_at(field.annotation, path[1:]) if field else []
    is_container = getattr(annotation, "__origin__", None) in (dict, list, tuple)
    rest = path[1:] if is_container else path
    return [key for argument in get_args(annotation) for key in _keys_at(argument, rest)]
