"""The option tables and script lines that every front end reads."""

import pytest

from slotwise.client import InputError
from slotwise.compat.options import Syntax
from slotwise.compat.scripts import embedded_options

SYNTAX = Syntax(
    "submit",
    flags=("-a", "--test"),
    valued=("-J", "--time", "--time-min"),
    optional=("--exclusive",),
    ignored_valued=("--hint",),
    aliases={"-t": "--time"},
    refused={"-Jd": "leave it out"},
)


@pytest.mark.parametrize(
    ("line", "options", "rest"),
    [
        ("-aJ x y -a", {"-a": [""], "-J": ["x"]}, ["y", "-a"]),
        ("-aJx -t5 --time=6 --time 7", {"-a": [""], "-J": ["x"], "--time": ["5", "6", "7"]}, []),
        ("--exc x", {"--exclusive": [""]}, ["x"]),
        ("--exclusive=user -- -a", {"--exclusive": ["user"]}, ["-a"]),
    ],
)
def test_each_way_of_writing_an_option_is_read(line, options, rest):
    assert SYNTAX.parse(line.split()) == (options, rest)


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("-Jd", "the option '-Jd'; leave it out"),
        ("-ax", "the option '-ax'"),
        ("--other=1", "the option '--other'"),
        ("--ti", "could be --time or --time-min"),
        ("--test=1", "takes no value"),
        ("-aJ", "-J needs a value"),
    ],
)
def test_a_refusal_names_the_option(word, cause):
    with pytest.raises(InputError, match=cause):
        SYNTAX.parse([word])


def test_the_first_command_can_end_a_scripts_options():
    script, remarks = "#!/bin/sh\n\n#X --hint=a\ntrue\n#X -a\n", []
    options = embedded_options(script, "#X", SYNTAX, remarks, only_at_top=True)
    assert options == {"--hint": ["a"]} and "line 5 follows a command" in remarks[0]
    assert SYNTAX.ignored(options) == ["accepted, with no effect here: --hint"]
