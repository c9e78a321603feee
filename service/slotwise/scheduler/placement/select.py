"""`select` expressions, worked out for all hosts at once."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from slotwise.common.units import GPU, MAX_AMOUNT, PARTS_PER_GPU, to_count
from slotwise.farmfile.model import SLOTS
from slotwise.request import model as lsf
from slotwise.scheduler.pool.hosts import HostTable, Mask, Scores
from slotwise.scheduler.pool.room import Room
from slotwise.scheduler.request.model import HostFilter, Part

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "==": operator.eq,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_MIRRORED = {"==": "==", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_MAX_ANSWERS = 8
_FALSE_WORDS = frozenset({"false", "no"})


class Selection(NamedTuple):
    """A part's host filter, split by how its answer changes with the load."""

    fixed: Mask
    rising: tuple[lsf.Clause, ...]
    """Clauses on free amounts that can only turn true as jobs end, such as `mem>100`."""
    erratic: tuple[lsf.Clause, ...]


def selection(part: Part, room: Room) -> Selection:
    return split_filter(part.filter, part.member.select, room, costly=part.is_costly)


def split_filter(
    wanted: HostFilter, clauses: Sequence[lsf.Clause], room: Room, *, costly: bool = False
) -> Selection:
    return room.table.derived(wanted, lambda: _split(wanted, clauses, room, costly))


def bound_of(clause: lsf.Clause) -> tuple[str, int, float] | None:
    """For such as `mem>100`: the name, 1 for a lower bound or -1 for an upper, and the bound.

    The name must be that of a resource. The bound is in the ledger's units, and rules out no
    amount that passes.
    """
    match clause.expression:
        case lsf.Comparison(sign, lsf.Name(name), lsf.Number(value)) if math.isfinite(value):
            if name == GPU and sign in _MIRRORED.keys() - {"=="}:
                count = to_count(GPU, max(-MAX_AMOUNT, min(value, MAX_AMOUNT)))
                is_exact = count / PARTS_PER_GPU == value
                step = 1 if sign[0] == ">" else -1
                return name, step, count + step * (is_exact and "=" not in sign)
            if sign in (">", ">="):
                return name, 1, math.floor(value) + 1 if sign == ">" else value
            if sign in ("<", "<="):
                return name, -1, math.ceil(value) - 1 if sign == "<" else value
    return None


def _split(
    wanted: HostFilter, clauses: Sequence[lsf.Clause], room: Room, costly: bool
) -> Selection:
    evaluate = Evaluator(room)
    fixed = room.table.everywhere
    for _, mask in constraint_masks(wanted, room.table):
        fixed = fixed & mask
    rising: list[lsf.Clause] = []
    erratic: list[lsf.Clause] = []
    for clause in clauses:
        if evaluate.reads_load(clause.expression):
            (rising if evaluate.is_rising(clause.expression) else erratic).append(clause)
        elif costly:
            # So many clauses would push everyone else's out of the table.
            fixed = fixed & evaluate.truth(clause.expression)
        else:
            truth = functools.partial(evaluate.truth, clause.expression)
            fixed = fixed & room.table.derived(("clause", clause.text), truth)
    return Selection(fixed, tuple(rising), tuple(erratic))


class LoadClauses:
    """A costly part's clauses on free amounts, with a cache of their latest answers."""

    def __init__(self, clauses: tuple[lsf.Clause, ...]) -> None:
        self._clauses = clauses
        self._names: list[str] = []
        self._answers: dict[tuple[bytes, ...], Mask] = {}

    def truth(self, room: Room) -> Mask:
        evaluate = Evaluator(room)
        mask = self._answers.get(self._amounts(evaluate))
        if mask is None:
            mask = room.table.everywhere
            for clause in self._clauses:
                mask = mask & evaluate.truth(clause.expression)
            if len(self._answers) >= _MAX_ANSWERS:
                self._answers.clear()
            self._names = sorted(evaluate.resources_read)
            self._answers[self._amounts(evaluate)] = mask
        return mask

    def _amounts(self, evaluate: "Evaluator") -> tuple[bytes, ...]:
        return tuple(np.asarray(evaluate.number(lsf.Name(name))).tobytes() for name in self._names)


def constraint_masks(wanted: HostFilter, table: HostTable) -> Iterator[tuple[str, Mask]]:
    if wanted.host:
        yield f"host {wanted.host}", table.named([wanted.host])
    for key, values in wanted.constraints:
        having = functools.partial(table.having, key, values)
        yield f"{key}={'|'.join(values)}", table.derived(("having", key, values), having)


def _as_number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        return math.nan
    return number if math.isfinite(number) else math.nan


class Evaluator:
    """Evaluates expressions for all hosts. A label that is no number compares as NaN."""

    def __init__(self, room: Room) -> None:
        self._room = room
        self._table = room.table
        self.resources_read: set[str] = set()

    def truth(self, node: lsf.Expression) -> Mask:
        match node:
            case lsf.And(operands):
                return functools.reduce(operator.and_, map(self.truth, operands))
            case lsf.Or(operands):
                return functools.reduce(operator.or_, map(self.truth, operands))
            case lsf.Not(operand):
                return ~self.truth(operand)
            case lsf.Comparison("!=", left, right):
                return ~self._compare("==", left, right)
            case lsf.Comparison(sign, left, right):
                return self._compare(sign, left, right)
            case lsf.Defined(name):
                return self._defined(name)
            case lsf.Name(name) if self._is_label(name):
                return self._table.label(name).where(
                    lambda value: value.lower() not in _FALSE_WORDS and _as_number(value) != 0
                )
            case lsf.Name():
                return self._for_all(self.number(node) > 0)
        return self._for_all(np.abs(self.number(node)) > 0)

    def number(self, node: lsf.Expression) -> Any:
        """One number for all hosts, or an array."""
        match node:
            case lsf.Number(value):
                return value
            case lsf.String(value):
                return _as_number(value)
            case lsf.Name(name):
                return self._named_number(name)
            case lsf.Arithmetic(sign, left, right):
                with np.errstate(all="ignore"):
                    result = _OPERATORS[sign](self.number(left) * 1.0, self.number(right))
                return np.where(np.isfinite(result), result, np.nan)
        return self.truth(node)

    def _compare(self, sign: str, left: lsf.Expression, right: lsf.Expression) -> Mask:
        right = self._resolved(left, right)
        if isinstance(left, lsf.Number | lsf.String) and isinstance(right, lsf.Name):
            sign, left, right = _MIRRORED[sign], right, left
        holds = _OPERATORS[sign]
        match left, right:
            case lsf.Name(name), lsf.String(text) if self._is_label(name):
                if sign == "==":
                    return self._table.having(name, (text,))
                return self._table.label(name).where(lambda value: holds(value, text))
            case lsf.Name(name), lsf.Number(number) if self._is_label(name):
                return self._table.label(name).where(lambda v: holds(_as_number(v), number))
        return self._for_all(holds(self.number(left), self.number(right)))

    def _resolved(self, left: lsf.Expression, right: lsf.Expression) -> lsf.Expression:
        """In `slots==ncpus` the bare word on the right is an amount, not text."""
        is_label = isinstance(left, lsf.Name) and self._is_label(left.name)
        if isinstance(right, lsf.String) and not is_label and not self._is_label(right.value):
            return lsf.Name(right.value)
        return right

    def _for_all(self, answer: Any) -> Mask:
        mask: Mask = answer if np.ndim(answer) else self._table.everywhere & bool(answer)
        return mask

    def _named_number(self, name: str) -> Any:
        if self._is_resource(name):
            self.resources_read.add(name)
            shared = name in self._room.shared
            free = self._room.free_shared(name) if shared else self._room.free(name)
            return free / PARTS_PER_GPU if name == GPU else free
        label = self._table.label_name(name)
        numbers = self._table.derived(("numbers", label), lambda: self._label_numbers(label))
        if name in lsf.TOTALS:
            return np.where(np.isnan(numbers), self._table.total(lsf.TOTALS[name]), numbers)
        return numbers

    def _label_numbers(self, name: str) -> Scores:
        codes, values = self._table.label(name)
        return np.array([_as_number(each[0]) if each else np.nan for each in values])[codes]

    def _defined(self, name: str) -> Mask:
        if name in self._room.shared or name in lsf.TOTALS:
            return self._table.everywhere
        table = self._table
        defined = table.label(name).where(lambda _: True)
        if name in table.resources:
            defined = defined | table.derived(
                ("declares", name),
                lambda: np.array([name in host.resources for host in table.in_order()], bool),
            )
        return defined

    def _is_resource(self, name: str) -> bool:
        return name == SLOTS or name in self._room.shared or name in self._table.resources

    def _is_label(self, name: str) -> bool:
        return not self._is_resource(name) and name not in lsf.TOTALS

    def reads_load(self, node: lsf.Expression) -> bool:
        match node:
            case lsf.Name(name):
                return self._is_resource(name)
            case lsf.Not(operand):
                return self.reads_load(operand)
            case lsf.Arithmetic(_, left, right):
                return self.reads_load(left) or self.reads_load(right)
            case lsf.Comparison(_, left, right):
                return self.reads_load(left) or self.reads_load(self._resolved(left, right))
            case lsf.And(operands) | lsf.Or(operands):
                return any(map(self.reads_load, operands))
        return False

    def is_rising(self, node: lsf.Expression) -> bool:
        match node:
            case lsf.And(operands) | lsf.Or(operands):
                return all(map(self.is_rising, operands))
            case lsf.Comparison(">" | ">=", lsf.Name(name), bound) | lsf.Comparison(
                "<" | "<=", bound, lsf.Name(name)
            ) if name not in self._room.shared and not self.reads_load(bound):
                return True
            case lsf.Name(name):
                return name not in self._room.shared
        return not self.reads_load(node)
