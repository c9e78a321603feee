"""Every option that `TaskSpec` declares works on the command line, in a file and in Python."""

import json
from pathlib import Path

import pytest

from slotwise.cli.commands import submit
from slotwise.cli.main import load_command
from slotwise.cli.quick import read_arguments
from slotwise.cli.task_options import given_fields
from slotwise.cli.taskfile import read_task_file
from slotwise.client import SliceSpec, Task, TaskSpec
from slotwise.client import options as o
from slotwise.client.specs import OPTIONS, SLICE_OPTIONS, to_message
from slotwise.common.errors import InputError

# What is typed after the flag, and the same value in Python, for each type of option.
EXAMPLES = {
    o.Text: ("a", "a"),
    o.Switch: (None, True),
    o.Count: ("7", 7),
    o.Duration: ("1m30s", 90),
    o.Grace: ("1m30s", 90),
    o.WarningSignal: ("USR1@2m", "sigusr1@120"),
    o.Begin: ("+2h", "+120m"),
    o.Endings: ("Lost, exit=75", ["exit=75", "lost"]),
    o.Size: ("2G", 2048),
    o.Texts: ("a", ["a"]),
    o.Choices: ("Begin, failure", ["begin", "failure"]),
    o.Variables: ("A=1", {"A": "1"}),
    o.Export: ("all", "all"),
    o.Indexes: ("1-3", "1-3"),
    o.SlotRange: ("2,4", "2,4"),
    o.Requests: ("span[hosts=1]", "span[hosts=1]"),
    o.Gpus: ("0.50", 0.5),
    o.Pairs: ("os=Linux", {"os": "Linux"}),
    o.Dependencies: ("12", "12"),
    o.Sources: ("12", "12"),
    o.NamedPaths: ("pip=a/b", {"pip": "a/b"}),
    o.ScratchPath: ("a", "a"),
    o.Directory: ("a", "a"),
    o.StreamPath: ("a", "a"),
    o.Deferred: ("a", ["a"]),
}


def example(option):
    if option.name == "slices":
        return ["--slice", "-n 2"], [{"slots": 2}], [SliceSpec(slots=2)]
    last_choice = str(option.metavar).rpartition("|")[2]
    typed, value = [last_choice] * 2 if type(option) is o.Choice else EXAMPLES[type(option)]
    return [option.flags[0], *filter(None, [typed])], value, value


def outcome(spec):
    return to_message(spec), list(spec.inputs)


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_means_the_same_in_every_form(offline, name):
    option = OPTIONS[name]
    words, in_file, in_python = example(option)
    expected = outcome(TaskSpec(["go"], **{name: in_python}))
    assert expected != outcome(TaskSpec(["go"]))

    by_typer = load_command("submit").make_context("submit", [*words, "go"]).params[name]
    for given in read_arguments(submit.submit, [*words, "go"]), {name: by_typer}:
        assert outcome(TaskSpec(["go"], **given_fields(given))) == expected

    Path("task.json").write_text(json.dumps({"command": "go", name: in_file}))
    assert [outcome(spec) for spec in read_task_file("task.json", {})] == [expected]

    if option.label:
        assert option.show(expected[0]) and not option.show(Task())
    if name in SLICE_OPTIONS:
        in_slice = given_fields({"slices": [" ".join(words)]})
        assert outcome(TaskSpec(["go"], **in_slice)) == expected


def test_gpus_join_the_request_and_a_slice_overrides_each_apart():
    slices = [SliceSpec(), SliceSpec(gpus=4), SliceSpec(request="select[big]")]
    task = to_message(TaskSpec(["go"], request="rusage[mem=1G]", gpus=2, slices=slices))
    assert [one.request for one in task.slices] == [
        "rusage[mem=1G] rusage[gpu=2]",
        "rusage[mem=1G] rusage[gpu=4]",
        "select[big] rusage[gpu=2]",
    ]
    for gpus, cause in {1.5: "neither a whole", "0.0005": "thousandth", "-1": "not a num"}.items():
        with pytest.raises(InputError, match=cause):
            to_message(TaskSpec(["go"], gpus=gpus))


def test_every_field_that_a_submitter_can_set_has_an_option():
    fields = {one.name for one in Task.DESCRIPTOR.fields if one.number not in range(50, 100)}
    set_by_the_client = {"command", "submit_dir", "submit_dir_stamp", "submit_env", "umask"}
    for_front_ends = {"env_templates", "make_cwd"}
    fields.remove("begin_after")  # It is the other form of `begin_time`.
    assert fields - {one.field for one in OPTIONS.values()} == set_by_the_client | for_front_ends
