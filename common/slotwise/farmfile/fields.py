"""The kinds of value that farm and scenario files hold."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    model_validator,
)

from slotwise.common.errors import FieldError, InputError, quoted
from slotwise.common.units import (
    GPU,
    MAX_AMOUNT,
    MAX_DURATION_SECONDS,
    canonical_resource,
    parse_amount,
    parse_duration,
    parse_gpus,
)

T = TypeVar("T")
MAX_NAME_LENGTH = 253


class Section(BaseModel):
    """A mapping with fixed keys. A key with nothing after it gets its default."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_values(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return {} if data is None else data
        known = cls.model_fields
        return {key: value for key, value in data.items() if value is not None or key not in known}


@dataclass(frozen=True, slots=True)
class Percent:
    hundredths: int
    """7500 for 75%."""

    def of(self, total: int) -> int:
        """Rounded down."""
        return total * self.hundredths // 10_000

    def __str__(self) -> str:
        return f"{self.hundredths / 100:g}%"


def _name(text: str) -> str:
    if not text or len(text) > MAX_NAME_LENGTH or not text.isprintable() or text != text.strip():
        raise InputError(
            f"{quoted(text)} is not a name: it takes 1 to {MAX_NAME_LENGTH} printable characters, "
            "with no space at either end"
        )
    return text


def _resource_name(text: object) -> str:
    if not isinstance(text, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.-]*", text):
        raise InputError(
            f"{quoted(text)} is not a resource name: it starts with a letter, "
            "and has only letters, digits, '_', '.' and '-'"
        )
    return canonical_resource(_name(text))


def _seconds(value: object) -> float:
    try:
        seconds = float(str(value))
    except ValueError:
        return parse_duration(str(value))
    if not 0 <= seconds <= MAX_DURATION_SECONDS:
        raise InputError(f"{quoted(value)} is not a duration from 0 to 100 years")
    return seconds


def _amount(resource: str, value: object) -> int:
    return parse_amount(resource, str(value))


def _quota(resource: str, value: object) -> int | float:
    return parse_gpus(str(value)) if resource == GPU else _amount(resource, value)


def _cap(resource: str, value: object) -> float | Percent:
    text = str(value).strip()
    if not text.endswith("%"):
        return _quota(resource, text)
    match = re.fullmatch(r"([0-9]{1,3}(?:\.[0-9]{1,2})?)\s*%", text)
    if not match or float(match[1]) > 100:
        raise InputError(f"{quoted(text)} is not a percentage from 0% to 100%")
    return Percent(round(float(match[1]) * 100))


def _by_resource(parse: Callable[[str, object], T]) -> Callable[[object], dict[str, T]]:
    def validate(data: object) -> dict[str, T]:
        if not isinstance(data, dict):
            raise InputError("expected an amount for each resource, such as {slots: 8, mem: 64G}")
        amounts: dict[str, T] = {}
        for key, value in data.items():
            try:
                resource = _resource_name(key)
                if resource in amounts:
                    raise InputError(f"{resource} is given twice")
                amounts[resource] = parse(resource, "" if value is None else value)
            except InputError as error:
                raise FieldError(str(error), str(key)) from None
        return amounts

    return validate


def _dump_caps(caps: dict[str, float | Percent]) -> dict[str, int | float | str]:
    return {name: str(cap) if isinstance(cap, Percent) else cap for name, cap in caps.items()}


def _lower_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _one_or_many(value: object) -> object:
    return (value,) if isinstance(value, str | int) else value


Keyword = BeforeValidator(_lower_case)
OneOrMany = BeforeValidator(_one_or_many)

Name = Annotated[str, AfterValidator(_name)]
Names = Annotated[tuple[Name, ...], OneOrMany]
ResourceName = Annotated[str, AfterValidator(_resource_name)]
LabelValue = Annotated[str, Field(max_length=1024)]
Seconds = Annotated[float, BeforeValidator(_seconds)]
PositiveSeconds = Annotated[float, Field(ge=0.001), BeforeValidator(_seconds)]
Count = Annotated[int, Field(ge=0, le=MAX_AMOUNT)]
SharedCount = Annotated[int, BeforeValidator(lambda value: _amount("", value))]
Priority = Annotated[int, Field(ge=0, le=2**31 - 1)]
Amounts = Annotated[dict[str, int], BeforeValidator(_by_resource(_amount))]
Quotas = Annotated[dict[str, int | float], BeforeValidator(_by_resource(_quota))]
"""Amounts, of which that of `gpu` need not be whole."""
Caps = Annotated[
    dict[str, int | float | Percent],
    PlainValidator(_by_resource(_cap)),
    PlainSerializer(_dump_caps),
]
