"""Turns the sections of one member into a `Member`, refusing by name what we can't honour."""

import re
from dataclasses import replace
from typing import Literal, NamedTuple

from lark import Token

from slotwise.common.errors import InputError, did_you_mean, quoted
from slotwise.common.units import GPU, canonical_resource, parse_amount, parse_task_gpus
from slotwise.farmfile.model import Scope
from slotwise.request.grammar import Node, Source, subtrees, tokens
from slotwise.request.model import (
    MAX_SLOTS,
    ComputeUnits,
    Member,
    OrderKey,
    Span,
    Usage,
)
from slotwise.request.select import build_clauses

MAX_RUSAGE_ALTERNATIVES = 64
MAX_SECTIONS = 256
MAX_SETTINGS = 256

_SECTIONS = ("select", "rusage", "span", "order", "same", "cu", "affinity")
_SCOPES: dict[str, Scope] = {"task": "slot", "slot": "slot", "host": "host", "job": "job"}
_SPANS: tuple[Literal["hosts", "ptile", "block"], ...] = ("hosts", "ptile", "block")
_AFFINITY = re.compile(r"affinity\[(?:core|thread)\(([0-9]+)(,[^:*]*)?\)(?:\*([0-9]+))?(:.*)?\]")
_NOT_RESERVABLE = {
    "slots": "slots can't be reserved in rusage; ask for them with -n",
    "tasks": "tasks is not a resource",
    "threshold": "rusage's threshold is not supported",
}


class Setting(NamedTuple):
    key: Token
    value: Token | None


def build_member(source: Source, node: Node) -> Member:
    member = Member()
    texts = []
    for count, section in enumerate(subtrees(node), 1):
        if count > MAX_SECTIONS:
            raise source.error(f"a request may have at most {MAX_SECTIONS} sections", section)
        text = source.of(section)
        if section.data == "list_section":
            member = _add_list(source, member, section)
        elif section.data == "affinity":
            member = _add_affinity(source, member, tokens(section)[0])
        else:
            bare = section.data != "select"
            text = f"select[{text}]" if bare else text
            for expression in [section] if bare else subtrees(section):
                member = replace(
                    member, select=(*member.select, *build_clauses(source, expression))
                )
        texts.append(text)
    return replace(member, text=" ".join(texts))


def whole_number(source: Source, what: str, text: str, place: Token) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not 1 <= int(text) <= MAX_SLOTS:
        cause = f"{what} takes a whole number from 1 to {MAX_SLOTS:,}, not {quoted(text)}"
        raise source.error(cause, place)
    return int(text)


def _add_affinity(source: Source, member: Member, section: Token) -> Member:
    match = _AFFINITY.fullmatch("".join(section.lower().split()))
    if not match:
        source.note("this affinity[...] is accepted, but only core(N) and thread(N) bind a task")
        return member
    count, details, times, options = match.groups()
    cores = whole_number(source, "affinity", count, section)
    cores *= whole_number(source, "affinity", times or "1", section)
    if member.cores_per_slot not in (0, cores):
        raise source.error("a second affinity contradicts the first; keep one", section)
    if details or options:
        source.note("affinity[...] binds the task to cores; its other settings are not acted on")
    if cores > 1:
        source.note("affinity[...] reserves no slots; with -n N and core(1), its cores are counted")
    return replace(member, cores_per_slot=cores)


def _add_list(source: Source, member: Member, section: Node) -> Member:
    opening = tokens(section)[0]
    name = opening.rstrip("[").strip().lower()
    if name == "affinity":
        raise source.error("affinity[...] is malformed", opening)
    if name not in _SECTIONS:
        cause = f"the section {quoted(name)} is not supported{did_you_mean(name, _SECTIONS)}"
        raise source.error(cause, opening)
    alternatives = [_settings(source, node) for node in subtrees(section)]
    if not alternatives:
        return member
    if name == "rusage":
        return replace(member, rusage=_rusage(source, member, alternatives))
    if len(alternatives) > 1:
        cause = f"{name} takes no alternatives; write {{...}} || {{...}}"
        raise source.error(cause, alternatives[1][0].key)
    settings = alternatives[0]
    if name == "order":
        return replace(member, order=member.order + _order(source, settings))
    if name == "same":
        labels = (*member.same, *(_plain_name(source, "same", setting) for setting in settings))
        return replace(member, same=tuple(dict.fromkeys(labels)))
    if name == "span":
        span = _span(source, settings)
        if member.span not in (None, span):
            raise source.error("a second span contradicts the first; keep one", opening)
        return replace(member, span=span)
    units = _compute_units(source, settings)
    if member.cu not in (None, units):
        raise source.error("a second cu contradicts the first; keep one", opening)
    return replace(member, cu=units)


def _settings(source: Source, node: Node) -> list[Setting]:
    pairs = [tokens(setting) for setting in subtrees(node)]
    if len(pairs) > MAX_SETTINGS:
        raise source.error(f"a section may list at most {MAX_SETTINGS} names", node)
    return [Setting(pair[0], pair[1] if len(pair) > 1 else None) for pair in pairs]


def _value(source: Source, setting: Setting) -> Token:
    if setting.value is None:
        raise source.error(f"{quoted(setting.key)} needs a value, such as =1", setting.key)
    return setting.value


def _plain_name(source: Source, section: str, setting: Setting, name: str = "") -> str:
    name = name or str(setting.key)
    if setting.value is not None or not re.match(r"[A-Za-z_]", name):
        raise source.error(f"{section} takes only names, as in {section}[a:b]", setting.key)
    return name


def _rusage(
    source: Source, member: Member, alternatives: list[list[Setting]]
) -> tuple[tuple[Usage, ...], ...]:
    """Every alternative so far, extended by each of this section's."""
    if len(member.rusage) * len(alternatives) > MAX_RUSAGE_ALTERNATIVES:
        cause = f"rusage may have at most {MAX_RUSAGE_ALTERNATIVES} alternatives"
        raise source.error(cause, alternatives[-1][0].key)
    added = [[(one.key, _usage(source, one)) for one in settings] for settings in alternatives]
    return tuple(_extend(source, earlier, new) for earlier in member.rusage for new in added)


def _extend(
    source: Source, earlier: tuple[Usage, ...], new: list[tuple[Token, Usage | None]]
) -> tuple[Usage, ...]:
    usages = {usage.resource: usage for usage in earlier}
    for key, usage in new:
        if usage and usages.setdefault(usage.resource, usage) != usage:
            raise source.error(f"rusage gives two amounts of {usage.resource}", key)
        if len(usages) > MAX_SETTINGS:
            raise source.error(f"rusage may list at most {MAX_SETTINGS} names", key)
    return tuple(usages.values())


def _usage(source: Source, setting: Setting) -> Usage | None:
    key, value = setting.key, _value(source, setting)
    if value.startswith("("):
        raise source.error("multi-phase rusage, a list in parentheses, is not supported", value)
    if key.lower() in ("duration", "decay"):
        if not re.fullmatch(r"[0-9]+(\.[0-9]*)?[smh]?", value, re.IGNORECASE):
            raise source.error(f"{key} takes a number, not {quoted(value)}", value)
        source.note(f"{key.lower()} is accepted, but the amount is held for the whole run")
        return None
    if key in _NOT_RESERVABLE or not re.match(r"[A-Za-z_]", key):
        raise source.error(_NOT_RESERVABLE.get(key, f"{quoted(key)} is not a resource name"), key)
    resource = canonical_resource(str(key))
    amount, slash, scope = value.partition("/")
    if slash and scope.lower() not in _SCOPES:
        raise source.error(f"{quoted('/' + scope)} is not one of /task, /host and /job", value)
    try:
        number = parse_task_gpus(amount) if resource == GPU else parse_amount(resource, amount)
        return Usage(resource, number, _SCOPES.get(scope.lower()))
    except InputError as error:
        raise source.error(f"{resource}: {error}", value) from None


def _order(source: Source, settings: list[Setting]) -> tuple[OrderKey, ...]:
    keys = []
    for setting in settings:
        # LSF's `!` asks for fresh numbers at each placement, which is what we always use.
        signed = setting.key.removeprefix("!").strip()
        name = _plain_name(source, "order", setting, signed.removeprefix("-"))
        keys.append(OrderKey(canonical_resource(name), reverse=signed.startswith("-")))
    return tuple(keys)


def _span(source: Source, settings: list[Setting]) -> Span | None:
    key = settings[0].key
    kind = next((kind for kind in _SPANS if kind == key.lower()), None)
    if kind is None:
        raise source.error(f"span[{key}] is not supported; use hosts=1, ptile=N or block=N", key)
    value = _value(source, settings[0])
    if kind == "ptile" and value.strip("'\"\\") == "!":
        cause = "span[ptile='!'], each host's own slot count, is not supported; give a number"
        raise source.error(cause, value)
    if kind == "ptile" and (len(settings) > 1 and settings[1].value is None):
        raise source.error("a ptile for each host type or model is not supported", value)
    if len(settings) > 1:
        raise source.error("span takes only one of hosts, ptile and block", settings[1].key)
    if kind == "hosts" and value == "-1":
        return None
    if kind == "hosts" and value != "1":
        raise source.error("span[hosts=...] takes only 1; use ptile=N for several hosts", value)
    return Span(kind, whole_number(source, kind, value, value))


def _compute_units(source: Source, settings: list[Setting]) -> ComputeUnits:
    values: dict[str, Token] = {}
    for setting in settings:
        key = setting.key.lower()
        if key not in ("type", "maxcus", "pref"):
            cause = f"cu[{setting.key}] is not supported; use type, maxcus or pref"
            raise source.error(cause, setting.key)
        if values.setdefault(key, _value(source, setting)) != setting.value:
            raise source.error(f"cu gives {key} twice", setting.key)
    if "pref" in values:
        source.note("cu's pref= is accepted, but not acted on")
    label, most = values.get("type"), values.get("maxcus")
    if label and not re.fullmatch(r"[\w./-]+", label):
        raise source.error(f"{quoted(label)} is not the name of a label", label)
    return ComputeUnits(str(label or ""), whole_number(source, "maxcus", most, most) if most else 0)
