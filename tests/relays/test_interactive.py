"""`run -i`, `run -it` and `exec` as people use them, on pipes and on a real terminal."""

import signal

from slotwise.client import Task, task_filter
from tests.relays.support import Screen

BASH = ["env", "PS1=ready> ", "HISTFILE=", "bash", "--norc"]


def named(client, name):
    (task,) = client.list_tasks(task_filter(name=name))
    return client.wait(task.id)


def test_bash_has_resizing_ctrl_c_and_job_control_and_nothing_is_stored(farm, client):
    with Screen(farm, "run", "-it", "--name", "shell", "--", *BASH) as screen:
        screen.expect("ready> ")
        screen.type("echo $TERM $(stty size)\r")
        screen.expect("xterm 30 100")
        screen.resize(40, 120)
        screen.type("until [ \"$(stty size)\" = '40 120' ]; do sleep 0.1; done; echo $((6*7))!\r")
        screen.expect("42!")
        screen.type("sh -c 'echo $((1+1))nd; exec sleep 600'\r")
        screen.expect("2nd")
        screen.type("\x1a")
        screen.expect("Stopped")
        screen.type("kill %1; sh -c 'echo $((1+2))rd; exec sleep 600'\r")
        screen.expect("3rd")
        screen.type("\x03")
        screen.expect("ready> ")
        screen.type("echo code $?; exit 7\r")
        screen.expect("code 130")
        assert screen.exit_code() == 7
        assert screen.is_restored
    assert client.read_output(named(client, "shell").id) == (b"", b"")


def test_the_terminal_is_restored_when_run_is_terminated(farm, client):
    with Screen(farm, "run", "-it", "--name", "cut", "--", *BASH) as screen:
        screen.expect("ready> ")
        assert not screen.is_restored
        screen.process.send_signal(signal.SIGTERM)
        assert screen.exit_code() == 130
        assert screen.is_restored
    assert named(client, "cut").state == Task.CANCELLED


def test_run_passes_stdin_on_or_says_that_it_does_not(farm):
    data = bytes(range(256)) * 10_000
    script = "cat; echo done >&2; exit 4"
    done = farm.cli("run", "-i", "--", "sh", "-c", script, input=data, text=False, check=False)
    assert (done.stdout, done.stderr, done.returncode) == (data, b"done\n", 4)
    done = farm.cli("run", "--", "cat", input="unread")
    assert done.stdout == "" and "-i passes it on" in done.stderr
    done = farm.cli("run", "-i", "--", "nothing-here", input="", check=False)
    assert done.returncode == 125 and "cannot run" in done.stderr
    assert "use `slotwise run`" in farm.cli("submit", "-i", "--", "cat", check=False).stderr


def test_exec_gives_the_commands_streams_and_exit_code(farm, task_id):
    command = ["--env", "A=b", "--", "sh", "-c", "cat; echo $A >&2; exit 5"]
    done = farm.cli("exec", task_id, "-i", *command, input="in", check=False)
    assert (done.stdout, done.stderr, done.returncode) == ("in", "b\n", 5)
    done = farm.cli("exec", task_id, "--rank", 3, "--", "true", check=False)
    assert done.returncode == 125 and "has no rank 3" in done.stderr
