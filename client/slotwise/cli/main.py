"""The `slotwise` program: its table of commands, of which only the one that is run is imported.

A command is a function with typer's annotations, a `typer.Typer` if it has subcommands, or a
`TaskCommand`. It fails by raising `InputError`, and sets another exit code by raising `typer.Exit`.
"""

import importlib
import io
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, NamedTuple

import typer
from typer.core import TyperCommand, TyperGroup

from slotwise.cli import front_ends
from slotwise.cli.quick import TaskCommand, read_arguments
from slotwise.common.version import VERSION
from slotwise.terminal.failures import report_failure


class Entry(NamedTuple):
    """A line in the table of commands."""

    target: str | Callable[[], Any]
    """`MODULE:NAME` under `slotwise.cli.commands`, or a function that makes the command."""
    summary: str
    context_settings: dict[str, Any] | None = None


_TAKES_A_COMMAND = {"allow_interspersed_args": False}
_READS_ITS_OWN_OPTIONS = {
    "allow_interspersed_args": False,
    "ignore_unknown_options": True,
    "help_option_names": ["--help"],
}

PANELS = {
    "Tasks": {
        "run": Entry("submit:run", "Run a command and show its output.", _TAKES_A_COMMAND),
        "submit": Entry("submit:submit", "Submit a command and print its id.", _TAKES_A_COMMAND),
        "wait": Entry("wait:wait", "Wait for tasks to end."),
        "ls": Entry("ls:ls", "List tasks, or the elements of an array."),
        "show": Entry("show:show", "Show a task and its attempts."),
        "logs": Entry("logs:logs", "Print a task's output."),
        "exec": Entry("reach:execute", "Run a further command inside a running task."),
        "forward": Entry("reach:forward", "Connect a port here to one of a running task."),
        "why": Entry("why:why", "Say why a task waits, or waited."),
        "fetch": Entry("fetch:fetch", "Download the files that a task collected."),
        "cancel": Entry("change:cancel", "Cancel tasks, by id or by filter."),
        "hold": Entry("change:hold", "Keep tasks from starting."),
        "release": Entry("change:release", "Let held tasks start."),
        "move": Entry("change:move", "Change tasks' queue, priority or time limit."),
        "signal": Entry("change:signal", "Send a signal to running tasks."),
        "suspend": Entry("change:suspend", "Stop running tasks where they are."),
        "resume": Entry("change:resume", "Let suspended tasks go on."),
        "requeue": Entry("change:requeue", "Stop running tasks, and queue them again."),
        "retry": Entry("retry:retry", "Run a task again, or an array's failed elements."),
        "delete": Entry("delete:delete", "Erase ended tasks, with their output and files."),
    },
    "The local farm": {
        "up": Entry("up:up", "Start the local farm."),
        "down": Entry("down:down", "Stop the local farm."),
        "env": Entry("env:env", "Print the local farm's settings as export lines."),
    },
    "Operating a farm": {
        "status": Entry("status:status", "Show health and backlog."),
        "ui": Entry("ui:ui", "Open the dashboard."),
        "apply": Entry("apply:apply", "Apply a farm file."),
        "farm": Entry("apply:farm", "Print the farm file in force."),
        "bots": Entry("bots:app", "List or remove bots; show the demand for more."),
        "drain": Entry("drain:drain", "Stop giving a bot new work."),
        "undrain": Entry("drain:undrain", "Put a drained bot back to work."),
        "queues": Entry("queues:app", "Show the queues; stop or resume one."),
        "licences": Entry("licences:app", "Show shared resources and limits; set a count."),
        "usage": Entry("usage:usage", "Report the hours that projects and users had."),
        "dead-letters": Entry("dead_letters:app", "List or retry work that could not be sent."),
        "check": Entry("check:check", "Test the stored state against every invariant."),
        "token": Entry("token:app", "Create, list and revoke tokens."),
    },
    "Deploying": {
        "serve": Entry("serve:app", "Run the API or a backend in the foreground."),
        "worker": Entry("worker:worker", "Run a worker in the foreground."),
        "bot": Entry("bot:bot", "Join a farm and run its tasks."),
        "migrate": Entry("migrate:migrate", "Create or upgrade the database's tables."),
        "move-to-store": Entry("move_to_store:move_to_store", "Move bytes to the object store."),
        "health": Entry("health:health", "Probe an API or a backend."),
        "tls": Entry("tls:tls", "Make a certificate, so that other machines can join."),
    },
    "Simulating": {
        "sim": Entry("sim:sim", "Simulate a scenario or a workload log."),
        "record": Entry("record:record", "Export the farm's recording."),
        "replay": Entry("replay:replay", "Replay a recording."),
    },
}
for _front_end in front_ends.FRONT_ENDS:
    PANELS[f"For {_front_end.scheduler} scripts"] = {
        name: Entry(partial(front_ends.program_command, name), summary, _READS_ITS_OWN_OPTIONS)
        for name, summary in _front_end.programs.items()
    } | {
        f"{_front_end.scheduler.lower()}-links": Entry(
            partial(front_ends.links_command, _front_end),
            f"{front_ends.links_summary(_front_end)}.",
        )
    }
COMMANDS = {name: entry for panel in PANELS.values() for name, entry in panel.items()}


def _import_target(entry: Entry) -> Any:
    if callable(entry.target):
        return entry.target()
    module, _, attribute = entry.target.partition(":")
    return getattr(importlib.import_module(f"slotwise.cli.commands.{module}"), attribute)


def load_command(name: str) -> Any:
    entry = COMMANDS[name]
    target = _import_target(entry)
    holder = typer.Typer(rich_markup_mode="markdown")
    if isinstance(target, typer.Typer):
        holder.add_typer(target, name=name)
    else:
        function = target.for_typer() if isinstance(target, TaskCommand) else target
        holder.command(name, context_settings=entry.context_settings)(function)
    return typer.main.get_group(holder).commands[name]


class _LazyGroup(TyperGroup):
    """Holds a bare name and summary for each command, until one is chosen."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        for panel, entries in PANELS.items():
            for name, entry in entries.items():
                self.add_command(TyperCommand(name, help=entry.summary, rich_help_panel=panel))

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] in COMMANDS:
            self.add_command(load_command(args[0]), args[0])
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError as error:
            # Typer would exit 1, which scripts could not tell from a failure.
            raise typer.Exit(report_failure(error)) from None


app = typer.Typer(
    cls=_LazyGroup,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"slotwise {VERSION}")
        raise typer.Exit


@app.callback()
def _slotwise(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """A scheduler for build, test, licence-bound and GPU farms. Try `slotwise run -- echo hi`."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command line, and returns its exit code."""
    if arguments is None:
        program = os.path.basename(sys.argv[0])
        arguments = [program, *sys.argv[1:]] if program in front_ends.PROGRAMS else sys.argv[1:]
    # gRPC's own log lines would land in the middle of a task's stderr.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = _run(list(arguments) or ["--help"])
        sys.stdout.flush()
    except (Exception, KeyboardInterrupt) as error:
        return report_failure(error)
    return code


def _run(arguments: list[str]) -> int:
    name, *words = arguments
    if name in front_ends.PROGRAMS and "--help" not in words:
        return front_ends.run_program(name, words)
    if name in COMMANDS and COMMANDS[name].context_settings is _TAKES_A_COMMAND:
        command = _import_target(COMMANDS[name])
        if (given := read_arguments(command, words)) is not None:
            try:
                command.act(given)
            except typer.Exit as done:
                return done.exit_code
            return 0
    code = typer.main.get_command(app).main(arguments, "slotwise", standalone_mode=False)
    return code if isinstance(code, int) else 0
