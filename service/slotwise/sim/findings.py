"""What a what-if found, in the sentences and tables that the terminal, JSON and the page share."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from slotwise.common.units import format_duration
from slotwise.sim.comparison import CLOSE_MS, CLOSE_SHARE, Comparison, Pair, Row
from slotwise.sim.summary import COLUMNS, Table, summary_json
from slotwise.sim.tally import Figures
from slotwise.sim.whatif import Answer
from slotwise.sim.wording import counted, listed

HOW_TO_READ = (
    "A cell that differs reads unchanged -> changed. Both farms are simulated. "
    "Waits are those of the tasks that start in both."
)
_NO_CHANGE = "none: this is the farm file that was recorded"
_TRUSTED_SHARE = 0.8

_COMPARED: dict[str, Callable[[Figures], str]] = {
    "TASKS": COLUMNS["TASKS"],
    "NEVER START": lambda figures: f"{figures.never_started:,}",
    **{name: show for name, show in COLUMNS.items() if name not in ("TASKS", "STARTED")},
}
_FITTED = ("TASKS", "NEVER START", "MEAN WAIT", "MAX WAIT", "EVICTIONS")


@dataclass(frozen=True, slots=True)
class Findings:
    change: list[str]
    verdict: list[str]
    """Who gains and who loses. The first sentence is the headline."""
    never_start: Table
    queues: Table
    users: Table
    fit: str
    fit_table: Table


def findings_of(answer: Answer) -> Findings:
    effect, fit = answer.effect, answer.fit
    return Findings(
        change=answer.change or [_NO_CHANGE],
        verdict=_verdict(effect),
        never_start=_never_start_table(effect),
        queues=_effect_table("QUEUE", _with_whole(effect)),
        users=_effect_table("USER", effect.users),
        fit=_fit_sentence(fit),
        fit_table=Table(
            ["QUEUE", *_FITTED], [[row.name, *_cells(row, _FITTED)] for row in _with_whole(fit)]
        ),
    )


def answer_json(answer: Answer) -> list[dict[str, Any]]:
    """A summary of the unchanged farm with its fit, and one of the changed farm with its effect."""
    effect, fit = answer.effect, answer.fit
    never_start = [
        {"task": pair.name, "queue": pair.after.queue, "user": pair.after.user}
        | {"starts_unchanged": pair.is_stranded, "why": _cause(pair)}
        for pair in _never_started(effect)
    ]
    unchanged = {
        "run": "unchanged",
        **summary_json(effect.before),
        "fit": {
            "verdict": _fit_sentence(fit),
            "close_share": _close_share(fit),
            "recorded": summary_json(fit.before),
            "simulated": summary_json(fit.after),
        },
    }
    changed = {
        "run": "what-if",
        "change": answer.change,
        "verdict": " ".join(_verdict(effect)),
        "never_start": never_start,
        "effect": {"queues": _rows_json(effect.queues), "users": _rows_json(effect.users)},
        **summary_json(effect.after),
    }
    return [
        {"event": "summary", **run, "assumptions": answer.assumptions}
        for run in (unchanged, changed)
    ]


def _rows_json(rows: Sequence[Row]) -> dict[str, Any]:
    return {
        row.name: {
            "outcome": row.outcome,
            "unchanged": asdict(row.before),
            "changed": asdict(row.after),
        }
        for row in rows
    }


def _verdict(effect: Comparison) -> list[str]:
    sentences = []
    if count := effect.whole.stranded:
        where = listed([f"{row.stranded:,} in {row.name}" for row in effect.queues if row.stranded])
        sentences.append(f"With this change, {counted(count, 'task')} would never start: {where}.")
    if any(row.outcome != "same" for row in (*effect.queues, *effect.users)):
        sentences += [_who("queue", effect.queues), _who("user", effect.users)]
    elif moved := sum(pair.before.waited_ms != pair.after.waited_ms for pair in effect.pairs):
        tasks = counted(moved, "task")
        sentences.append(f"No queue or user gains or loses, though the wait changes for {tasks}.")
    elif not sentences:
        sentences.append("No difference: every task waits as long as in the unchanged farm.")
    if count := sum(not pair.before.is_served for pair in _never_started(effect)):
        sentences.append(f"With or without it, {counted(count, 'task')} would never start.")
    return sentences


def _who(kind: str, rows: Sequence[Row]) -> str:
    clauses = []
    mixed = [f"{row.name} ({_how(row)})" for row in rows if row.outcome == "mixed"]
    for outcome, plural in (("loses", "lose"), ("gains", "gain")):
        some = [row for row in rows if row.outcome == outcome]
        some.sort(key=lambda row: (-abs(row.more_never_started), -abs(row.longer_wait)))
        names = [f"{row.name} ({_how(row)})" for row in some]
        if len(names) > 1:
            clauses.append(f"{kind}s {listed(names)} {plural}")
        elif names or not mixed:
            clauses.append(f"{kind} {names[0]} {outcome}" if names else f"no {kind} {outcome}")
    if mixed:
        clauses.append(f"it is mixed for {kind}{'s' * (len(mixed) > 1)} {listed(mixed)}")
    sentence = "; ".join(clauses)
    return f"{sentence[0].upper()}{sentence[1:]}."


def _how(row: Row) -> str:
    before, after = (COLUMNS["MEAN WAIT"](figures) for figures in (row.before, row.after))
    wait = f"mean wait {before} -> {after}"
    if not (count := row.more_never_started):
        return wait
    starts = f"starts {counted(abs(count), 'fewer task' if count > 0 else 'more task')}"
    return f"{starts}, but {wait}" if row.outcome == "mixed" else starts


def _never_started(effect: Comparison) -> list[Pair]:
    """The tasks that the changed farm never starts, with those that it strands first."""
    pairs = [pair for pair in effect.pairs if pair.after.counted and not pair.after.is_served]
    return sorted(pairs, key=lambda pair: not pair.is_stranded)


def _cause(pair: Pair) -> str:
    if pair.after.state == "pending":
        return pair.after.obstacle or "still waiting at the last session"
    return "cancelled or expired while waiting"


def _never_start_table(effect: Comparison) -> Table:
    groups = defaultdict(list)
    for pair in _never_started(effect):
        groups[pair.queue, pair.after.user, pair.is_stranded].append(pair)
    rows = [
        [
            queue,
            user or "-",
            f"{len(pairs):,}",
            "they start" if is_stranded else "never start",
            f"{pairs[0].name}: {_cause(pairs[0])}",
        ]
        for (queue, user, is_stranded), pairs in groups.items()
    ]
    return Table(["QUEUE", "USER", "TASKS", "UNCHANGED", "FOR EXAMPLE"], rows)


def _with_whole(comparison: Comparison) -> list[Row]:
    rows = comparison.queues
    return rows if len(rows) == 1 else [*rows, comparison.whole]


def _effect_table(heading: str, rows: Sequence[Row]) -> Table:
    cells = [[row.name, row.outcome, *_cells(row, list(_COMPARED))] for row in rows]
    return Table([heading, "OUTCOME", *_COMPARED], cells)


def _cells(row: Row, columns: Sequence[str]) -> list[str]:
    shown = ((_COMPARED[name](row.before), _COMPARED[name](row.after)) for name in columns)
    return [before if before == after else f"{before} -> {after}" for before, after in shown]


def _close_share(fit: Comparison) -> float:
    close = [pair.is_close for pair in fit.pairs if pair.before.counted]
    return sum(close) / len(close) if close else 1.0


def _fit_sentence(fit: Comparison) -> str:
    close = sum(pair.is_close for pair in fit.pairs if pair.before.counted)
    sentence = (
        f"With nothing changed, the simulation gives {close:,} of "
        f"{counted(fit.whole.before.tasks, 'task')} a wait within "
        f"{format_duration(CLOSE_MS / 1000)} or {CLOSE_SHARE:.0%} of the recorded one."
    )
    if _close_share(fit) < _TRUSTED_SHARE:
        sentence += " That is a loose match, so take small gains and losses with care."
    return sentence
