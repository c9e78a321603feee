"""Turns the syntax of a `select` into clauses."""

import math
from typing import Any

from slotwise.common.errors import InputError, quoted
from slotwise.common.units import MEMORY_RESOURCES, canonical_resource, parse_mebibytes
from slotwise.request.grammar import Node, Source, subtrees, tokens
from slotwise.request.model import (
    TOTALS,
    And,
    Arithmetic,
    Clause,
    Comparison,
    Defined,
    Expression,
    Name,
    Not,
    Number,
    Or,
    String,
)

_QUANTITIES = MEMORY_RESOURCES | {"slots"} | TOTALS.keys()
_HOST_KINDS = (Name("type"), Name("model"))


def build_clauses(source: Source, node: Node, depth: int = 0) -> list[Clause]:
    """Splits at every outer `&&`, so that a trace can name the part that a host fails."""
    source.check_depth(depth, node)
    if node.data in ("both", "group"):
        parts = subtrees(node)
        return [clause for part in parts for clause in build_clauses(source, part, depth + 1)]
    return [Clause(_condition(source, node, depth), source.of(node))]


def _condition(source: Source, node: Node, depth: int) -> Expression:
    """Refuses what would parse as a number, and so pass the very hosts it was meant to stop."""
    expression = _operand(source, node, depth)
    while node.data == "group":
        node = subtrees(node)[0]
    text = source.of(node)
    if node.data == "minus":
        raise source.error("'-' for 'not' is not supported; write '!'", node)
    if node.data == "number" and text[-1].isalpha():
        cause = f"{quoted(text)} is a size, not a condition; compare it, as in model=={text}"
        raise source.error(cause, node)
    return expression


def _operand(source: Source, node: Node, depth: int) -> Expression:
    expression = _expression(source, node, depth + 1)
    if isinstance(expression, String):
        raise source.error("quoted text can only be compared with a label", node)
    return expression


def _expression(source: Source, node: Node, depth: int) -> Expression:
    source.check_depth(depth, node)
    parts = subtrees(node)
    word: Any = "".join(tokens(node))
    match node.data:
        case "number":
            return _number(source, node, word)
        case "string":
            return String(word[1:-1])
        case "word":
            return String(word)
        case "name":
            return Name(canonical_resource(word))
        case "defined":
            return Defined(canonical_resource(word))
        case "group":
            return _expression(source, parts[0], depth + 1)
        case "comparison":
            return _comparison(source, "==" if word == "=" else word, parts, depth)
    build = _condition if node.data in ("negation", "both", "either") else _operand
    operands = tuple(build(source, part, depth) for part in parts)
    match node.data:
        case "negation":
            return Not(operands[0])
        case "minus":
            return Arithmetic("-", Number(0), operands[0])
        case "arithmetic":
            return Arithmetic(word, *operands)
    return And(operands) if node.data == "both" else Or(operands)


def _number(source: Source, node: Node, text: str) -> Number:
    try:
        value = float(parse_mebibytes(text) if text[-1].isalpha() else text)
    except InputError as error:
        raise source.error(str(error), node) from None
    if not math.isfinite(value) or value >= 2**63:
        raise source.error(f"the number {quoted(text)} is too large", node)
    return Number(value)


def _comparison(source: Source, operator: Any, parts: list[Node], depth: int) -> Expression:
    if operator not in ("==", "!="):
        return _ordering(source, operator, parts, depth)
    left, right = (_expression(source, part, depth + 1) for part in parts)
    if left in _HOST_KINDS and right == String("any"):
        return Number(float(operator == "=="))
    if left in _HOST_KINDS and right == String("local") and parts[1].data == "word":
        cause = "'local', the kind of the submitting host, is not supported; name the one you need"
        raise source.error(cause, parts[1])
    if isinstance(right, String) and parts[1].data == "word":
        right = _meaning_of_word(source, left, right, parts[1])
    return Comparison(operator, left, right)


def _ordering(source: Source, operator: Any, parts: list[Node], depth: int) -> Comparison:
    """A label may be ordered against text: quoted, or ending in a digit as in `os>=CENT7`."""
    left = _operand(source, parts[0], depth)
    if not isinstance(left, Name) or left.name in _QUANTITIES:
        return Comparison(operator, left, _operand(source, parts[1], depth))
    right = _expression(source, parts[1], depth + 1)
    if isinstance(right, Name) and right.name[-1].isdigit():
        right = String(right.name)
    return Comparison(operator, left, right)


def _meaning_of_word(source: Source, left: Expression, word: String, node: Node) -> Expression:
    """`model==7700K` compares text, but `mem==2G` and `mem==maxmem` compare amounts."""
    if isinstance(left, Name) and left.name not in _QUANTITIES:
        return word
    if word.value[0].isdigit():
        return _number(source, node, word.value) if word.value[-1].isalpha() else word
    return Name(canonical_resource(word.value))
