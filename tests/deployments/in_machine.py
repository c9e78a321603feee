"""`in_machine.py TOKEN TOKEN` checks the bot that systemd runs, and prints what held."""

import subprocess
import sys
import time
from pathlib import Path

from tunnel import open_inner_end
from users import PATIENCE_SECONDS, check_apart, first_line, submit

from slotwise.client import Client, Task, succeeded

BOT, UNIT = "unit", "slotwise-bot"
CGROUP = Path("/sys/fs/cgroup/system.slice/slotwise-bot.service")


def unit(name):
    command = ["systemctl", "show", "--value", f"--property={name}", UNIT]
    return subprocess.check_output(command, text=True).strip()


def check_memory_cap(client):
    bot = unit("MainPID")
    # Pages of a file in memory belong to no process, so only the kernel can have counted them.
    script = """
        cat /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/memory.max
        exec 3>/dev/shm/filler; rm /dev/shm/filler; head -c 200M /dev/zero >&3
    """
    task = client.wait(submit(client, BOT, script, mem_limit="32M"), timeout=PATIENCE_SECONDS)
    assert task.attempts[0].killed_by_mem_limit, task
    assert client.read_output(task.id)[0] == b"%d\n" % (32 * 2**20)
    assert succeeded(
        client.wait(submit(client, BOT, "true", mem_limit="32M"), timeout=PATIENCE_SECONDS)
    )
    assert unit("MainPID") == bot and not list(CGROUP.glob("task-*"))
    print("capped by the kernel", flush=True)


def check_restart(client):
    bot = unit("MainPID")
    subprocess.run(["systemctl", "kill", "--kill-whom=main", "--signal=KILL", UNIT], check=True)
    while unit("MainPID") in (bot, "0"):
        assert unit("ActiveState") != "failed"
        time.sleep(5)
    check_memory_cap(client)
    print("restarted", flush=True)


def check_drain(client):
    task_id = submit(client, BOT, "echo ready; until test -e /run/finish; do sleep 1; done")
    first_line(client, task_id)
    subprocess.run(["systemctl", "stop", "--no-block", UNIT], check=True)
    while unit("SubState") != "stop":
        time.sleep(5)
    time.sleep(3)
    assert client.get(task_id).state == Task.RUNNING
    Path("/run/finish").touch()
    task = client.wait(task_id, timeout=PATIENCE_SECONDS)
    assert succeeded(task) and len(task.attempts) == 1, task
    subprocess.run(["systemctl", "stop", UNIT], check=True)
    assert unit("Result") == "success"
    print("drained", flush=True)


open_inner_end("/dev/ttyS1", [7470, 7471])
subprocess.run(["systemctl", "enable", "--no-reload", "--now", UNIT], check=True)
ca = Path("/etc/slotwise/ca.pem")
first, second = (Client("api:7470", token, tls_ca=ca) for token in sys.argv[1:])
check_apart(BOT, first, second)
for check in (check_memory_cap, check_restart, check_drain):
    check(first)
