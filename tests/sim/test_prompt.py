import io
import os
import pty
import select
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.simulation import SCENARIOS, slotwise

PROGRAM = Path(sys.executable).with_name("slotwise")


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompt") / "limits.rec"
    assert slotwise("sim", SCENARIOS / "limits-and-compounds.yaml", "--record", path).code == 0
    return path


def answers(transcript):
    """Each command's line, with what it printed."""
    return [tuple(part.split("\n", 1)) for part in transcript.split("replay> ")[1:]]


@pytest.fixture
def ask(recording, monkeypatch):
    def run(*commands):
        monkeypatch.setattr(
            sys, "stdin", io.TextIOWrapper(io.BytesIO("\r\n".join(commands).encode()))
        )
        output = slotwise("replay", recording, "--interactive")
        assert (output.code, output.err) == (0, "")
        return [answer for _, answer in answers(output.out)]

    return run


def test_a_script_gets_the_trace_of_each_decision(recording):
    script = "step\n" + "".join(f"trace {task}\n" for task in range(201, 206)) + "run 3000\nquit\n"
    done = subprocess.run(
        [PROGRAM, "replay", recording, "--interactive"],
        input=script,
        capture_output=True,
        text=True,
        check=True,
    )
    said = dict(answers(done.stdout))
    assert "member 1, 1*{rusage[license=1]}: placed" in said["trace 201"]
    assert "member 2, 2*{rusage[mem=1024]}: placed" in said["trace 201"]
    assert "limit cluster_slots: 3 of 6 in use, needs 4: stops it" in said["trace 202"]
    assert "member 2, 1*{rusage[mem=512]}: not tried" in said["trace 202"]
    assert "w01 ruled out by select[mem>20000]" in said["trace 203"]
    assert "limit cluster_slots: 6 of 6 in use, needs 1: stops it" in said["trace 203"]
    assert "answer from: search" in said["trace 204"]
    assert "answer from: cache" in said["trace 205"]
    assert "TOO_BIG" in said["trace 204"]
    assert "TOO_BIG" in said["trace 205"]
    assert said["run 3000"].startswith("session 2 of 3, time 3000")
    assert "start  202 on {w01: 3, w02: 2}\n  start  203 on {w02: 1}" in said["run 3000"]
    assert "\x1b" not in done.stdout


def test_going_back_shows_what_stepping_did(ask):
    first, second, _, end, back, rewound, start = ask(
        "step", "step", "step", "step", "back", "run -1000", "back 9"
    )
    assert (back, rewound) == (second, first)
    assert (end, start) == ("the end of the recording\n", "the start, time 0\n")


def test_until_stops_at_each_event_of_a_task(ask):
    said = ask(*["until 202"] * 4, "until 999")
    for answer, event in zip(said, ("pend   202", "start  202", "end    202"), strict=False):
        assert event in answer
    assert "nothing more happens" in said[3]
    assert "no task '999'" in said[4]


def test_listings_show_the_state_after_the_cycle(ask):
    _, tasks, hosts, queues, limits, licences = (
        [" ".join(line.split()) for line in answer.splitlines()]
        for answer in ask("step", "tasks limit", "hosts w01", "queues", "limits", "licenses")
    )
    assert [line.split()[0] for line in tasks] == ["TASK", "202", "203"]
    assert hosts[1:] == ["w01 1 slots 3 of 4, mem 2G of 16G"]
    assert queues[1].startswith("default best_effort, fifo 4 4")
    assert "cluster_slots pool slots 6 of 6" in limits
    assert licences[1] == "license 1 2"


def test_a_trace_can_be_written_but_not_over_the_recording(ask, recording, tmp_path):
    _, trace, _, _, refused = ask(
        "step",
        "trace 203",
        f"write {tmp_path}/a.txt",
        f"trace 203 > '{tmp_path}/b c.txt'",
        f"write {recording}",
    )
    assert (tmp_path / "a.txt").read_text() == (tmp_path / "b c.txt").read_text() == trace
    assert "already in use" in refused


def test_a_mistake_gets_a_hint_and_the_prompt_goes_on(ask, tmp_path):
    mistakes = {
        "stpe": "did you mean 'step'?",
        "trace 201": "step first",
        "trace": "trace TASK",
        "step two": "not a number",
        "run soon": "not a duration",
        f"write {tmp_path}/x": "no trace",
    }
    *errors, step, missing = ask(*mistakes, "STEP", f"trace 202 {tmp_path}/no/x")
    for error, hint in zip(errors, mistakes.values(), strict=True):
        assert hint in error
    assert step.startswith("session 1 of 3")
    assert "No such file" in missing


def test_a_terminal_has_completion_and_history(recording):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    command = [PROGRAM, "replay", recording, "-i"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, env=environment) as process:

        def expect(*texts):
            seen = b""
            for text in texts:
                while text not in seen:
                    assert select.select([ours], [], [], 60)[0], seen
                    seen += os.read(ours, 4096)
                seen = seen.partition(text)[2]

        try:
            expect(b"replay>")
            for keys, texts in [
                (b"st\t", [b"ep"]),
                (b"\r", [b"session 1 of 3", b"replay>"]),
                (b"\x1b[A", [b"step"]),
                (b"\r", [b"session 2 of 3", b"replay>"]),
            ]:
                os.write(ours, keys)
                expect(*texts)
            os.write(ours, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def test_the_words_that_people_guess_work_too(ask):
    guesses = {"list": "tasks", "ls hosts w01": "hosts w01", "show 202": "tasks 202"}
    guesses |= {"list licenses": "licences", "why 203": "trace 203"}
    guessed = ask("s", *guesses)
    assert guessed == ask("step", *guesses.values())
    assert not any(answer.startswith("error") for answer in guessed)
