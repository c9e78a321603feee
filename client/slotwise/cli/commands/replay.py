"""`slotwise replay`."""

import contextlib
import json
from pathlib import Path
from typing import Annotated

import typer

from slotwise.cli.commands.replay_prompt import Prompt
from slotwise.cli.commands.sim import (
    EventsOption,
    JsonLinesOption,
    ReportOption,
    line_printer,
    open_output,
    progress_bar,
    read_farm,
)
from slotwise.common.errors import InputError, naming, printable
from slotwise.common.version import VERSION
from slotwise.recording.reader import Recording
from slotwise.recording.replay import Replay
from slotwise.sim.clock import Clock
from slotwise.sim.findings import HOW_TO_READ, answer_json, findings_of
from slotwise.sim.recorded import read_run
from slotwise.sim.report import render_run, render_what_if
from slotwise.sim.summary import summary_json, summary_table
from slotwise.sim.tally import Tally
from slotwise.sim.whatif import Answer, WhatIf, answer
from slotwise.terminal.output import print_table, say


def replay(
    file: Annotated[Path, typer.Argument(help="From `slotwise record` or `sim --record`.")],
    verify: Annotated[
        bool, typer.Option("--verify", help="Exit 0 only if every decision comes out the same.")
    ] = False,
    interactive: Annotated[
        bool, typer.Option("--interactive", "-i", help="Step through it at a prompt.")
    ] = False,
    farm: Annotated[
        Path | None, typer.Option(metavar="FILE", help="What if this had been the farm file?")
    ] = None,
    add_hosts: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST[:COUNT]", help="What if there had been more like this host?"),
    ] = None,
    remove_hosts: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="What if these hosts had not been there?"),
    ] = None,
    report: ReportOption = None,
    events: EventsOption = None,
    as_json: JsonLinesOption = False,
) -> None:
    """Replay a recording: verify it, step through it, or try it under other settings."""
    asks_what_if = bool(farm or add_hosts or remove_hosts)
    if verify + interactive + asks_what_if > 1 or (interactive and (report or as_json)):
        raise InputError("--verify, --interactive and a what-if are separate runs; choose one")
    change = WhatIf(read_farm(farm), add_hosts or (), remove_hosts or ()) if asks_what_if else None
    with naming(file):
        recording = Recording.open(file)
    if recording.cut_off:
        cycles = len(recording.cycle_times_ms)
        say(f"the recording is cut off; replaying up to its last whole session, number {cycles}")
    if interactive:
        return Prompt(Replay(recording), file).interact()
    output = open_output(report, file, farm) if report else contextlib.nullcontext()
    if change:
        with output as page:
            found = _what_if(recording, change, bool(events), as_json)
            if page:
                page.write(render_what_if(f"What-if on {printable(file.name)}", found).encode())
        return _print_answer(found, as_json)
    with output as page:
        _play(recording, verify, not verify if events is None else events, as_json)
        if verify and not page:
            return None
        recorded = read_run(recording)
        if page:
            title = f"Replay of {printable(file.name)}"
            page.write(render_run(title, recorded.tally, recorded.assumptions).encode())
    return _print_figures(recorded.tally, recorded.assumptions, as_json)


def _play(recording: Recording, verify: bool, events: bool, as_json: bool) -> None:
    clock = Clock(live=bool(recording.header.pool))
    player = Replay(recording, verify=verify)
    player.narrate(line_printer(clock, as_json) if events else None)
    with progress_bar(len(recording.cycle_times_ms), prints_lines=events) as progress:
        while player.step() and not (verify and player.difference):
            progress(player.cycles)
    maker = {"other_scheduler": True} if player.met_other_scheduler else {}
    if player.met_other_scheduler:
        outcome = (
            "this one need not decide alike" if verify else "its decisions are shown as recorded"
        )
        say(f"Another version of the scheduler made this recording; {outcome}.")
    if difference := player.difference:
        if as_json:
            print(json.dumps({"event": "difference", **difference._asdict(), **maker}))
        say(f"session {difference.session}, at {clock.show(difference.time_ms)}, differs:")
        say(f"  recorded: {difference.recorded}")
        say(f"  replayed: {difference.replayed}")
        if recording.header.version != VERSION:
            say(f"It was recorded by Slotwise {recording.header.version}, and this is {VERSION}.")
        if verify:
            raise typer.Exit(1)
    elif verify and as_json:
        counts = {"sessions": player.cycles, "decisions": player.decisions}
        print(json.dumps({"event": "verified", **counts, "cut_off": recording.cut_off, **maker}))
    elif verify:
        print(f"verified: {player.decisions:,} decisions in {player.cycles:,} sessions match")


def _what_if(recording: Recording, change: WhatIf, events: bool, as_json: bool) -> Answer:
    tell = line_printer(Clock(live=bool(recording.header.pool)), as_json) if events else None
    with progress_bar(100, prints_lines=events) as progress:
        return answer(read_run(recording), change, tell=tell, progress=progress)


def _print_answer(found: Answer, as_json: bool) -> None:
    if as_json:
        for line in answer_json(found):
            print(json.dumps(line))
        return
    findings = findings_of(found)
    lines = ["The change:", *(f"  {line}" for line in findings.change), "", *findings.verdict]
    print(*map(printable, lines), sep="\n")
    if findings.never_start.rows:
        print("\nTasks that never start:")
        print_table(*findings.never_start)
    print(f"\n{HOW_TO_READ}")
    print_table(*findings.queues)
    print()
    print_table(*findings.users)
    print("\nHow closely the simulation matches the recording (recorded -> simulated):")
    print(findings.fit)
    print_table(*findings.fit_table)
    for note in found.assumptions:
        print(f"Note: {note}.")


def _print_figures(tally: Tally, notes: list[str], as_json: bool) -> None:
    if as_json:
        figures = summary_json(tally)
        print(json.dumps({"event": "summary", "run": "recorded", **figures, "assumptions": notes}))
        return
    print()
    print_table(*summary_table(tally))
    for note in notes:
        print(note)
