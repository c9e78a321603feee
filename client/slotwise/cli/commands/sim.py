"""`slotwise sim`, and the parts of it that `replay` shares."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, BinaryIO

import typer

from slotwise.common.errors import InputError, naming, printable
from slotwise.common.outfiles import write_whole
from slotwise.farmfile.doubts import idle_caps
from slotwise.farmfile.load import MAX_FARM_FILE_BYTES, load_farm
from slotwise.farmfile.model import Farm
from slotwise.recording.frames import MAGIC
from slotwise.recording.narrator import Line, describe
from slotwise.scheduler.plugins.load import check_plugins
from slotwise.sim.clock import Clock
from slotwise.sim.engine import simulate
from slotwise.sim.scenario import MAX_SCENARIO_BYTES, load_scenario
from slotwise.sim.summary import summary_json, summary_table
from slotwise.sim.swf import is_swf, load_swf
from slotwise.sim.workload import milliseconds
from slotwise.terminal.output import print_table, say

JsonLinesOption = Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")]
ReportOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also write an HTML page with charts.")
]
EventsOption = Annotated[
    bool | None,
    typer.Option(
        "--events/--summary",
        help="Print what happens to each task, or only the figures.",
        show_default=False,
    ),
]


def sim(
    file: Annotated[Path, typer.Argument(help="A scenario, or a log named .swf or .swf.gz.")],
    farm: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A farm file to use instead of its own.")
    ] = None,
    record: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a recording.")
    ] = None,
    report: ReportOption = None,
    events: EventsOption = None,
    as_json: JsonLinesOption = False,
) -> None:
    """Simulate a scenario or a workload log on the real scheduler, with a virtual clock."""
    settings = read_farm(farm)
    with naming(file):
        if is_swf(file):
            workload = load_swf(file, settings)
        else:
            content = read_start(file, MAX_SCENARIO_BYTES)
            if content.startswith(MAGIC):
                raise InputError("this is a recording; run it with `slotwise replay`")
            workload = load_scenario(content, settings)
    on_hosts = (name for host in workload.start.hosts for name in host.resources)
    for doubt in idle_caps(workload.start.farm, on_hosts):
        say(f"warning: {doubt}")
    if events is None:
        events = as_json or not is_swf(file)
    with (
        open_output(record, file, farm, report)
        if record
        else contextlib.nullcontext() as recording,
        open_output(report, file, farm) if report else contextlib.nullcontext() as page,
    ):
        with progress_bar(len(workload.arrivals), prints_lines=events) as progress:
            tally = simulate(
                workload,
                tell=line_printer(Clock(live=False), as_json) if events else None,
                record=recording.write if recording else None,
                progress=progress,
            )
        notes = [f"skipped {count:,} jobs: {cause}" for cause, count in workload.skipped.items()]
        if page:
            from slotwise.sim.report import render_run

            title = f"Simulation of {printable(file.name)}"
            page.write(render_run(title, tally, notes).encode())
    if as_json:
        skipped = sum(workload.skipped.values())
        print(json.dumps({"event": "summary", **summary_json(tally), "skipped": skipped}))
    else:
        print(end="\n" if events else "")
        print_table(*summary_table(tally))
    for note in notes:
        say(note)


def read_start(path: Path, max_bytes: int) -> bytes:
    """Reads a file, but only so far past its limit that a parser can tell it is too large."""
    with path.open("rb") as file:
        return file.read(max_bytes + 1)


def read_farm(path: Path | None) -> Farm | None:
    if path is None:
        return None
    with naming(path):
        return load_farm(read_start(path, MAX_FARM_FILE_BYTES), check_plugins)


def open_output(path: Path, *others: Path | None) -> contextlib.AbstractContextManager[BinaryIO]:
    """Refuses to overwrite one of the command's other files."""
    for other in filter(None, others):
        both_exist = path.exists() and other.exists()
        if path.samefile(other) if both_exist else path.resolve() == other.resolve():
            raise InputError(f"{path} is already in use by this command; name another file")
    return write_whole(path)


def line_printer(clock: Clock, as_json: bool) -> Callable[[Line], None]:
    if as_json:
        return lambda line: print(json.dumps(line))
    return lambda line: print(
        printable(f"{clock.show(milliseconds(line['time'])):>8}  {describe(line)}")
    )


@contextlib.contextmanager
def progress_bar(total: int, *, prints_lines: bool) -> Iterator[Callable[[int], None]]:
    """A progress display for a terminal, unless other lines are about to be printed there."""
    if not sys.stderr.isatty() or (prints_lines and sys.stdout.isatty()):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Scheduling", total=total)
        yield lambda done: bar.update(task, completed=done)
