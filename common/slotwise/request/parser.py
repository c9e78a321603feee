"""Parses and merges requests."""

import functools
from collections.abc import Iterable
from dataclasses import replace
from weakref import WeakValueDictionary

from slotwise.common.errors import InputError
from slotwise.request.grammar import Node, Source, parse_tree, subtrees, tokens
from slotwise.request.model import MAX_SLOTS, Compound, Member, Request
from slotwise.request.sections import build_member, whole_number

MAX_ALTERNATIVES = 64
MAX_MEMBERS = 64
_SHORT_LENGTH = 512

_adopted: WeakValueDictionary[str, Request] = WeakValueDictionary()


def parse_request(text: str) -> Request:
    """Raises `InputError`, with a caret under the place at fault."""
    if request := _adopted.get(text):
        return request
    return _parse_short(text) if len(text) <= _SHORT_LENGTH else _parse_long(text)


def adopt_parsed(text: str, request: Request) -> Request:
    """Spares `parse_request` the work, for as long as the caller keeps what this returns."""
    return _adopted.setdefault(text, request)


def _parse(text: str) -> Request:
    if not text.strip():
        return Request()
    source = Source(text)
    alternatives = _alternatives(source, parse_tree(text), depth=0)
    if len({one.cores_per_slot for compound in alternatives for one in compound.members}) > 1:
        source.note("affinity[...] differs between the request's parts, so the task is not bound")
    return Request(tuple(alternatives), tuple(source.notes))


# Two caches, so that long requests can't fill the memory.
_parse_short = functools.lru_cache(maxsize=4096)(_parse)
_parse_long = functools.lru_cache(maxsize=32)(_parse)


def _alternatives(source: Source, request: Node, depth: int) -> list[Compound]:
    source.check_depth(depth, request)
    alternatives: list[Compound] = []
    for node in subtrees(request):
        if node.data == "simple":
            alternatives.append(Compound((build_member(source, node),)))
        else:
            alternatives += _compound(source, node, depth)
        if len(alternatives) > MAX_ALTERNATIVES:
            raise source.error(f"a request may have at most {MAX_ALTERNATIVES} alternatives", node)
    return alternatives


def _compound(source: Source, node: Node, depth: int) -> list[Compound]:
    terms = subtrees(node)
    for term in terms:
        if term.data != "term":
            cause = "a section outside the braces of a compound is not supported; move it inside"
            raise source.error(cause, term)
        for delay in (token for token in tokens(term) if token.type == "DELAY"):
            cause = f"a timed alternative ({''.join(delay.split())}) is not supported; leave it out"
            raise source.error(cause, delay)
    if len(terms) == 1 and not tokens(terms[0]):
        return _alternatives(source, subtrees(terms[0])[0], depth + 1)
    if len(terms) > MAX_MEMBERS:
        raise source.error(f"a compound may have at most {MAX_MEMBERS} members", terms[MAX_MEMBERS])
    compound = Compound(tuple(_member(source, term, last=term is terms[-1]) for term in terms))
    if compound.counted_slots > MAX_SLOTS:
        raise source.error(f"a task may have at most {MAX_SLOTS:,} slots", node)
    return [compound]


def _member(source: Source, term: Node, *, last: bool) -> Member:
    inner = subtrees(subtrees(term)[0])[0]
    if inner.data != "simple":
        raise source.error("a member of a compound can't hold alternatives or a compound", inner)
    member = build_member(source, inner)
    for count in tokens(term):
        slots = whole_number(source, "a member", count.partition("*")[0].strip(), count)
        return replace(member, slots=slots)
    if not last:
        raise source.error("only the last member may leave out its count, as in 2*{...}", term)
    return member


def merge_requests(texts: Iterable[str]) -> str:
    """One request for several `-R` options. Plain ones apply to each member of a compound."""
    given = [text.strip() for text in texts if text.strip()]
    requests = [parse_request(text) for text in given]
    if len(given) <= 1:
        return "".join(given)
    plain = [request for request in requests if _is_plain(request)]
    braced = [request for request in requests if not _is_plain(request)]
    if len(braced) > 1:
        raise InputError("only one -R option may be a compound or have alternatives")
    merged = " ".join(request.alternatives[0].members[0].text for request in plain)
    if braced:
        compounds = braced[0].alternatives
        if any(len(one.members) > 1 for one in compounds) and any(one.resources for one in plain):
            raise InputError(
                "it is unclear which member of the compound the other -R option's rusage is for; "
                "move it inside the braces"
            )
        merged = " || ".join(_with_sections(compound, merged) for compound in compounds)
    parse_request(merged)
    return merged


def _is_plain(request: Request) -> bool:
    return len(request.alternatives) == 1 and not request.alternatives[0].counted_slots


def _with_sections(compound: Compound, sections: str) -> str:
    return " + ".join(
        (f"{member.slots}*" if member.slots else "") + f"{{{f'{member.text} {sections}'.strip()}}}"
        for member in compound.members
    )
