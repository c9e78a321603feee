"""`users.py BOT TOKEN TOKEN` has two users' tasks try to reach a task of the first, on that bot."""

import os
import sys
import time

from slotwise.client import Client, Task, TaskSpec, succeeded

PATIENCE_SECONDS = 900
"""In an emulated machine, a bot can take minutes to start."""

VICTIM = 'touch made "$HOME/made" "$TMPDIR/made"; echo $$ $PWD $HOME $TMPDIR; exec sleep 9000'
# Each is a line of shell that succeeds if it gets through. $1 to $4 are what the victim printed.
TO_THE_TASK = {
    "variables": "grep -aq SECRET= /proc/$1/environ",
    "signal": "kill -0 $1",
    "output": ": >> /proc/$1/fd/1",
    "scratch": "cat $2/made",
    "home": "cat $3/made",
    "TMPDIR": "cat $4/made",
}
TO_THE_BOT = {
    "its-token": "cat /proc/1/environ || cat /proc/$PPID/environ || cat /etc/slotwise/bot.env",
    "its-keeper": "kill -0 $PPID",
    "its-outbox": "ls $3/../../../outbox",
    "its-code": "test -w /opt/slotwise/bin/slotwise",
}


def submit(client, bot, script, *arguments, **options):
    command = ["sh", "-c", script, "sh", *arguments]
    spec = TaskSpec(command, dimensions=[f"id={bot}"], wait_for_capacity=True, **options)
    return client.submit(spec)


def first_line(client, task_id):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (output := client.read_output(task_id)[0].decode()).endswith("\n"):
        task = client.get(task_id)
        assert task.state in (Task.PENDING, Task.RUNNING) and time.monotonic() < deadline, task
        time.sleep(5)
    return output


def check_apart(bot, first, second):
    # A file to send puts it in a scratch directory.
    victim = submit(first, bot, VICTIM, env={"SECRET": "x"}, inputs=["users.py"])
    facts = first_line(first, victim).split()
    reaches = (TO_THE_TASK | TO_THE_BOT).items()
    script = "".join(f"({line}) >/dev/null && echo {name}\n" for name, line in reaches) + "true"
    # The first user's own task shows that the reaches can succeed.
    for client, expected in ((first, list(TO_THE_TASK)), (second, [])):
        task = client.wait(submit(client, bot, script, *facts), timeout=PATIENCE_SECONDS)
        through = client.read_output(task.id)[0].decode().split()
        assert succeeded(task) and through == expected, (through, task)
    first.cancel(victim)
    assert first.wait(victim, timeout=PATIENCE_SECONDS).state == Task.CANCELLED
    print("kept apart", flush=True)


if __name__ == "__main__":
    os.chdir(os.path.dirname(__file__))
    check_apart(sys.argv[1], *(Client(token=token) for token in sys.argv[2:]))
