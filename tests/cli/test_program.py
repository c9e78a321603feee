import socket

import pytest

from slotwise.cli.commands.submit import submit
from slotwise.cli.main import COMMANDS, load_command
from slotwise.cli.quick import read_arguments
from slotwise.common.version import VERSION
from slotwise.terminal.connect import connect
from tests.support.farm import clean_environment, run_cli


@pytest.mark.parametrize("name", COMMANDS)
def test_every_listed_command_loads_and_has_help(offline, name):
    assert f"slotwise {name}" in offline(name, "--help").out


def test_version(offline):
    assert offline("--version").out == f"slotwise {VERSION}\n"


def test_a_mistyped_command_or_option_gets_two_lines(offline):
    assert "'submit'" in offline("sumbit", code=2).err
    first, second = offline("ls", "--stat", "x", code=2).err.splitlines()
    assert "--state" in first and "slotwise ls --help" in second


def test_with_no_farm_the_error_names_both_ways_out(offline):
    (line,) = offline("ls", code=1).err.splitlines()
    assert "slotwise up" in line and "SLOTWISE_SERVER" in line


@pytest.mark.parametrize("command", [["ls"], ["wait", "1"], ["logs", "-f", "1"]])
def test_a_server_that_never_answered_is_not_waited_for(offline, monkeypatch, command):
    monkeypatch.setitem(connect.__kwdefaults__, "retry_seconds", 0.05)
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{not_listening.getsockname()[1]}"
        monkeypatch.setenv("SLOTWISE_SERVER", address)
        monkeypatch.setenv("SLOTWISE_TOKEN", "any")
        first, second = offline(*command, code=1).err.splitlines()
    assert f"cannot reach {address}" in first and "SLOTWISE_SERVER" in second


def test_a_wrong_token_is_named_as_the_cause(slotwise, monkeypatch):
    monkeypatch.setenv("SLOTWISE_TOKEN", "wrong")
    assert "SLOTWISE_TOKEN" in slotwise("ls", code=1).err


@pytest.mark.parametrize(("typed", "offered"), [("sub", "submit"), ("submit --ti", "--time-limit")])
def test_the_shell_can_complete_commands_and_their_options(typed, offered):
    env = clean_environment() | {
        "_SLOTWISE_COMPLETE": "complete_bash",
        "COMP_WORDS": f"slotwise {typed}",
        "COMP_CWORD": str(len(typed.split())),
    }
    assert run_cli(env=env).stdout.split() == [offered]


def test_the_quick_reader_agrees_with_typer_on_every_option():
    command = load_command("submit")
    words = []
    for option in command.params:
        for flag in (flag for flag in option.opts if flag.startswith("-")):
            attached = [f"{flag}=8"] if flag.startswith("--") else [flag, "8"]
            words += [flag] if option.is_flag else [flag, "7", *attached]
    for rest in (["--", "-a", "--name"], ["echo", "--", "--hold"]):
        expected = command.make_context("submit", words + rest).params
        assert read_arguments(submit, words + rest) == {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in expected.items()
        }


@pytest.mark.parametrize(
    "words", [["-n4"], ["--nmae", "x"], ["--retries", "x"], ["--name"], ["-h"]]
)
def test_the_quick_reader_leaves_the_unusual_to_typer(words):
    assert read_arguments(submit, words) is None
