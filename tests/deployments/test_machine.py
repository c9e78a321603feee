"""The systemd unit and the cgroup v2 memory cap, in a virtual machine with no network device."""

import subprocess
import sys

import pytest

from tests.deployments.engine import CACHE
from tests.support.shell import REPOSITORY

CHECKS_UNIT = """
[Unit]
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate
[Service]
Type=oneshot
WorkingDirectory=/tests
ExecStart=/opt/slotwise/bin/python in_machine.py {} {}
ExecStopPost=journalctl --no-pager --lines 40 --unit slotwise-bot
StandardOutput=tty
TTYPath=/dev/ttyS0
"""
# Its arguments are the command for podman.
MAKE_DISK = """
    root=$("$@" mount "$("$@" create --network none machine)")
    "$@" cp join:/tmp/slotwise-join "$root/etc/slotwise"
    echo 'BOT_OPTIONS="--name unit --slots 4"' >>"$root/etc/slotwise/bot.env"
    cp "$SOURCE/deploy/systemd/slotwise-bot.service" "$root/etc/systemd/system"
    mkdir "$root/tests"
    cp "$SOURCE"/tests/deployments/{users,in_machine,tunnel}.py "$root/tests"
    echo "$CHECKS_UNIT" >"$root/etc/systemd/system/checks.service"
    echo "127.0.0.1 localhost api backend" >"$root/etc/hosts"
    cp "$root"/boot/vmlinuz-* "$FOLDER/kernel"
    mkfs.ext4 -q -d "$root" "$FOLDER/disk" 2G
"""
KERNEL_OPTIONS = """
    root=/dev/nvme0n1 rw console=ttyS0 quiet panic=-1 mitigations=off init=/usr/lib/systemd/systemd
    systemd.unit=checks.service systemd.firstboot=off systemd.mask=systemd-modules-load.service
    systemd.mask=ldconfig.service systemd.mask=systemd-journal-catalog-update.service
"""


def make_disk(compose, tokens):
    engine = compose.engine
    engine.add_host("join")
    command = ["slotwise", "tls", "api", "backend", "--out", "/keys"]
    env = compose.services["migrate"]["environment"]
    engine.start("join", "slotwise", command, env, ["--volume=keys:/keys", "--workdir=/tmp"])
    assert engine.exit_code("join") == 0, engine.log("join")
    settings = [f"SOURCE={REPOSITORY}", f"FOLDER={engine.folder}"]
    settings.append(f"CHECKS_UNIT={CHECKS_UNIT.format(*tokens)}")
    engine.call("env", *settings, "bash", "-ec", MAKE_DISK, "-", *engine.podman_command)


@pytest.fixture(scope="module")
def console(compose, tokens):
    """The farm stays outside, since emulation is slow."""
    make_disk(compose, tokens)
    engine, folder = compose.engine, compose.engine.folder
    tunnel = [*engine.enter, "nsenter", "--net=/run/netns/join", sys.executable]
    tunnel += [REPOSITORY / "tests/deployments/tunnel.py", folder / "serial"]
    tunnel += [f"7470={engine.addresses['api']}", f"7471={engine.addresses['backend']}"]
    # It ends with the machine, or else with the engine.
    outer_end = subprocess.Popen(tunnel, stdout=subprocess.PIPE)
    assert outer_end.stdout.readline() == b"ready\n"
    with open(CACHE / "console.log", "w+", errors="replace") as log:
        subprocess.run(
            [
                *("unshare", "--net", "qemu-system-x86_64", "-nodefaults", "-nic", "none"),
                *("-accel", "tcg", "-m", "768", "-display", "none", "-no-reboot"),
                *("-serial", "stdio", "-serial", f"unix:{folder}/serial"),
                *("-drive", f"file={folder}/disk,format=raw,if=none,id=disk,cache=unsafe"),
                *("-device", "nvme,drive=disk,serial=disk"),
                *("-kernel", folder / "kernel", "-append", " ".join(KERNEL_OPTIONS.split())),
            ],
            stdin=subprocess.DEVNULL,
            stdout=log,
            check=True,
        )
        outer_end.communicate()
        log.seek(0)
        return log.read()


@pytest.mark.parametrize("line", ["kept apart", "capped by the kernel", "restarted", "drained"])
def test_the_bot_under_systemd(console, line):
    assert line in console.splitlines(), console[-6000:]
