"""Kubernetes label selectors, such as `dep in (eng, sales), tier != test, !frozen`."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass

from slotwise.common.errors import InputError, quoted

MAX_SELECTOR_LENGTH = 16_384

_KEY = r"[A-Za-z0-9][A-Za-z0-9_./-]*+"
_VALUE = r"(?:[A-Za-z0-9][A-Za-z0-9_.-]*+)?"
_REQUIREMENT = re.compile(
    rf"""\s*+(?:
        !\s*+(?P<absent>{_KEY})
      | (?P<key>{_KEY})(?:
            \s*+(?P<equality>==|=|!=)\s*+(?P<value>{_VALUE})
          | \s++(?P<set>in|notin)\s*+\((?!\s*+\))
            (?P<values>\s*+{_VALUE}(?:\s*+,\s*+{_VALUE})*+)\s*+\)
        )?
    )\s*+(?:,(?!\s*+\Z)|\Z)""",
    re.VERBOSE,
)


@dataclass(frozen=True, slots=True)
class LabelTest:
    key: str
    values: frozenset[str] | None
    """None for any value."""
    negated: bool

    def matches(self, labels: Mapping[str, str]) -> bool:
        found = self.key in labels and (self.values is None or labels[self.key] in self.values)
        return found != self.negated


@dataclass(frozen=True, slots=True)
class Selector:
    """An empty selector matches everything."""

    requirements: tuple[LabelTest, ...]

    def matches(self, labels: Mapping[str, str]) -> bool:
        return all(requirement.matches(labels) for requirement in self.requirements)


@functools.lru_cache(maxsize=1024)
def parse_selector(text: str) -> Selector:
    if len(text) > MAX_SELECTOR_LENGTH:
        raise InputError(f"a selector may have at most {MAX_SELECTOR_LENGTH:,} characters")
    text = text.strip()
    requirements = []
    position = 0
    while position < len(text):
        match = _REQUIREMENT.match(text, position)
        if not match:
            raise InputError(
                f"malformed selector at {quoted(text[position:].strip())}; "
                "write it like 'dep in (eng, sales), tier != test, !frozen'"
            )
        requirements.append(_requirement(match))
        position = match.end()
    return Selector(tuple(requirements))


def _requirement(match: re.Match[str]) -> LabelTest:
    if match["absent"]:
        return LabelTest(match["absent"], None, negated=True)
    if match["equality"]:
        return LabelTest(match["key"], frozenset({match["value"]}), match["equality"] == "!=")
    if match["set"]:
        values = frozenset(value.strip() for value in match["values"].split(","))
        return LabelTest(match["key"], values, negated=match["set"] == "notin")
    return LabelTest(match["key"], None, negated=False)
