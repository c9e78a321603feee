"""Further processes and ports, through the Python client."""

import hashlib
import os
import random
import socket
import subprocess
import sys
import threading

import grpc
import pytest

from slotwise.api.settings import ApiSettings
from slotwise.client import Client, InputError, SlotwiseError, Task, TaskSpec, Terminal
from slotwise.local.certificates import issue
from slotwise.relays.peers import own_location, pass_to_peer
from slotwise.server.errors import RefusedError
from slotwise.v1.admin_pb2 import CreateTokenRequest, RevokeTokenRequest, Token
from slotwise.v1.relays_pb2 import BotFrame
from tests.relays.support import inside, running
from tests.support.farm import SLOTWISE, destroy
from tests.support.rights import ORDINARY, has_namespaces, with_rights
from tests.support.waiting import wait_until

DATA = random.Random(1).randbytes(5_000_000)
# It answers only when the other side has finished, so it needs a half-closed connection.
SERVER = """
import hashlib, socket
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
while True:
    with listener.accept()[0] as connection, connection.makefile("rb") as file:
        connection.sendall(hashlib.sha256(file.read()).digest())
"""
TELLS_OF_A_HANG_UP = "exec 2>&-; trap ': >{}; exit' HUP; echo ready; while :; do sleep 1; done"


def test_it_has_the_attempts_directory_and_variables_and_its_own(farm, client, nearby, task_id):
    script = 'echo "$PWD $COLOUR $SHAPE $SLOTWISE_TASK_ID"; echo no >/dev/stderr; exit 3'
    expected = (f"{farm.folder} red round {task_id}\n".encode(), b"no\n", 3)
    for one in client, nearby:
        assert inside(one, task_id, script, env={"SHAPE": "round"}) == expected
    assert inside(client, task_id, "kill -9 $$")[2] == 137
    assert client.read_output(task_id) == (b"", b"")


def test_bytes_pass_unchanged_and_input_need_not_be_read(client, task_id):
    assert inside(client, task_id, "cat", DATA) == (DATA, b"", 0)
    assert inside(client, task_id, "head -c 5", DATA) == (DATA[:5], b"", 0)


def test_input_that_comes_after_the_exit_loses_no_output(farm, client, task_id):
    mark = farm.folder / "exited"
    script = f"for n in 1 2 3 4 5 6 7 8 9; do echo $n; sleep 0.02; done; : >{mark}; exit 3"
    with client.exec(task_id, ["sh", "-c", script]) as relay:
        wait_until(mark.exists)
        for _ in range(3):
            inside(client, task_id, "true")
            relay.write(b"late")
        assert relay.communicate()[0].split() == [b"%d" % n for n in range(1, 10)]
        assert relay.wait() == 3


def test_a_terminal_has_the_size_and_type_that_were_asked_for(client, task_id):
    script = "stty size; echo $TERM >/dev/tty; cat"
    output, _, code = inside(client, task_id, script, terminal=Terminal(11, 22, "vt100"))
    assert (output, code) == (b"11 22\r\nvt100\r\n", 0)


def test_a_slow_reader_holds_the_writer_back(farm, client, task_id):
    tally = farm.folder / "tally"
    script = f"while head -c 1000000 /dev/zero; do echo >>{tally}; done"
    with client.exec(task_id, ["sh", "-c", script]) as relay:
        wait_until(tally.exists)

        def has_stopped():
            before = tally.stat().st_size
            inside(client, task_id, "sleep 0.3")
            return tally.stat().st_size == before

        wait_until(has_stopped)
        held_at = tally.stat().st_size
        assert held_at < 40
        while tally.stat().st_size == held_at:
            assert relay.read()


def test_closing_hangs_up_even_on_a_process_that_reads_nothing(farm, client, task_id):
    mark = farm.folder / "closed"
    with client.exec(task_id, ["sh", "-c", TELLS_OF_A_HANG_UP.format(mark)]) as relay:
        assert relay.read().data == b"ready\n"
        relay.write(DATA[: 2**21])
        writer = threading.Thread(target=relay.write, args=[DATA * 4])
        writer.start()
    writer.join()
    wait_until(mark.exists)


def test_it_ends_with_the_attempt(farm, client):
    mark = farm.folder / "finish"
    spec = TaskSpec(["sh", "-c", f"until [ -e {mark} ]; do sleep 0.05; done"])
    with running(client, spec) as task_id, client.exec(task_id, ["sleep", "600"]) as relay:
        mark.touch()
        assert relay.wait() == 129
        ended = client.wait(task_id)
    assert (ended.state, list(ended.attempts[0].notices)) == (Task.SUCCEEDED, [])


def test_it_runs_on_a_host_that_only_stands_by(farm, client):
    spec = TaskSpec(["sleep", "600"], slots=2, request="span[ptile=1]")
    with running(client, spec) as task_id:
        for rank in 1, 1, 0:
            assert inside(client, task_id, "echo $SLOTWISE_RANK", rank=rank)[0] == b"%d\n" % rank
        with client.exec(task_id, ["sleep", "600"], rank=1) as relay:
            client.cancel(task_id)
            assert relay.wait() == 143
        assert client.wait(task_id).state == Task.CANCELLED
    with running(client, TaskSpec(["sleep", "600"], slots=14)):
        pass


def test_bad_input_is_refused_with_its_cause(farm, client, task_id):
    held, array = (client.submit(TaskSpec(["true"], hold=True, array=one)) for one in ("", "1-2"))
    other = farm.client(farm.token("user", "bob"))
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        cases = {
            "is not running: it is WAITING": lambda: client.exec(held, ["true"]),
            "is an array; name one element": lambda: client.exec(array, ["true"]),
            "there is no task 999999": lambda: client.exec("999999", ["true"]),
            "has no rank 1: it runs on one host": lambda: client.exec(task_id, ["true"], rank=1),
            "cannot run .nothing-here": lambda: client.exec(task_id, ["nothing-here"]),
            "cannot run .nor-here": lambda: client.exec(task_id, ["nor-here"], terminal=Terminal()),
            "the name of a variable": lambda: client.exec(task_id, ["true"], env={"A=": ""}),
            "the limit is 1 MiB": lambda: client.exec(task_id, ["x" * 2**20]),
            "as a list": lambda: client.exec(task_id, "ls -l"),
            "a port is from 1 to 65535": lambda: client.open_port(task_id, 70_000),
            "Connection refused": lambda: client.open_port(task_id, unused.getsockname()[1]),
            "takes no input": lambda: client.attach(task_id),
            "or an admin may reach into": lambda: other.exec(task_id, ["true"]),
            "an admin may reach into": lambda: other.open_port(task_id, 80),
            "runs once": lambda: client.submit(TaskSpec(["cat"], interactive=True, retries=1)),
            "never stored": lambda: client.submit(TaskSpec(["cat"], tty=True, output="log")),
        }
        for cause, call in cases.items():
            with pytest.raises((SlotwiseError, InputError), match=cause):
                call()
    assert inside(client, task_id, "true") == (b"", b"", 0)


def test_forward_carries_connections_until_the_task_ends(farm, client):
    with running(client, [sys.executable, "-Sc", SERVER]) as task_id:
        port = int(wait_until(lambda: client.read_output(task_id)[0]))
        command = [*SLOTWISE, "forward", task_id, f"0:{port}"]
        forward = subprocess.Popen(command, env=farm.env(), stdout=subprocess.PIPE, text=True)
        try:
            local_port = int(forward.stdout.readline().split()[1].rpartition(":")[2])
            for data in b"", DATA:
                with socket.create_connection(("127.0.0.1", local_port)) as connection:
                    connection.sendall(data)
                    connection.shutdown(socket.SHUT_WR)
                    assert connection.makefile("rb").read() == hashlib.sha256(data).digest()
            client.cancel(task_id)
            assert forward.wait(90) == 0
        finally:
            destroy(forward)


def test_a_broken_relay_is_said_and_stops_only_a_task_that_lacks_its_input(farm, client, task_id):
    mark, api = farm.folder / "broken", farm.add_api()
    fed = client.submit(TaskSpec(["sh", "-c", f"cat; touch {mark}.whole"], interactive=True))
    with Client(api.address, farm.admin_token) as doomed:
        doomed.attach(fed).write(b"half")
        with pytest.raises(SlotwiseError, match="already has a client"):
            client.attach(fed)
        relay = doomed.exec(task_id, ["sh", "-c", TELLS_OF_A_HANG_UP.format(mark)])
        assert relay.read().data == b"ready\n"
        api.kill()
        with pytest.raises(SlotwiseError, match=f"the relay to task {task_id} broke") as caught:
            relay.wait()
    assert caught.value.code == grpc.StatusCode.UNAVAILABLE
    wait_until(mark.exists)
    ended = client.wait(fed)
    assert (ended.state, ended.message) == (Task.FAILED, "the relay that carried its input broke")
    assert not mark.with_suffix(".whole").exists()
    assert inside(client, task_id, "echo alive")[0] == b"alive\n"


def test_a_resumable_relay_loses_nothing_when_apis_restart(farm, client, task_id):
    expected = "".join(f"{number}\n" for number in range(1, 3_000_001)).encode()
    gate = farm.folder / "restarted"
    remote = f"echo before; until [ -e {gate} ]; do sleep 0.1; done; echo after; exit 4"
    launch = ["sh", "-c", '$SLOTWISE_RSH "${SLOTWISE_HOSTS#*,}" "$0"', remote]
    gang = client.submit(TaskSpec(launch, slots=2, request="span[ptile=1]"))
    wait_until(lambda: any(client.read_output(gang)))
    with client.exec(task_id, ["sh", "-c", "seq 3000000; exit 3"], resumable=True) as relay:
        pieces = [relay.read()]
        clients_api, bots_api = farm.all("api")[:2]
        clients_api.stop()
        bots_api.kill()
        for api in clients_api, bots_api:
            api.start()
        farm.wait_ready()
        pieces += relay
        assert relay.wait() == 3
    gate.touch()
    assert (client.wait(gang).exit_code, client.read_output(gang)[0]) == (4, b"before\nafter\n")
    assert (
        hashlib.sha256(b"".join(one.data for one in pieces)).digest()
        == hashlib.sha256(expected).digest()
    )


def test_a_resumable_relay_hangs_up_when_it_is_closed(farm, client, task_id):
    mark = farm.folder / "resumable"
    command = ["sh", "-c", TELLS_OF_A_HANG_UP.format(mark)]
    with client.exec(task_id, command, resumable=True) as relay:
        assert relay.read().data == b"ready\n"
    wait_until(mark.exists)
    with pytest.raises(SlotwiseError, match="cannot run"):
        client.exec(task_id, ["nothing-here"], resumable=True)


def test_revoking_a_token_ends_its_streams_but_not_those_within_its_task(farm, client):
    mark = farm.folder / "revoked"
    token = client.admin.CreateToken(CreateTokenRequest(token=Token(name="eve", role="admin")))
    eve = farm.client(token.secret)
    task_id = eve.submit(["sh", "-c", "echo up; sleep 600"])
    try:
        wait_until(lambda: client.read_output(task_id)[0])
        own_token = inside(client, task_id, "echo $SLOTWISE_TOKEN")[0].decode().strip()
        launched = farm.client(own_token).exec(task_id, ["cat"])
        relay = eve.exec(task_id, ["sh", "-c", TELLS_OF_A_HANG_UP.format(mark)])
        output = eve.stream_output(task_id)
        assert (relay.read().data, next(output).data) == (b"ready\n", b"up\n")
        client.admin.RevokeToken(RevokeTokenRequest(id=token.id))
        for stream in relay, output:
            with pytest.raises(SlotwiseError, match="revoked"):
                list(stream)
        wait_until(mark.exists)
        assert launched.communicate(b"alive") == (b"alive", b"")
    finally:
        client.cancel(task_id, force=True)


@pytest.mark.parametrize("kind", ["sandbox", "account"])
def test_it_is_confined_as_the_command_is(farm, kind):
    if not (has_namespaces() if kind == "sandbox" else os.geteuid() == 0):
        pytest.skip("needs namespaces, or root")
    prefix = with_rights(ORDINARY) if kind == "sandbox" else ()
    bot, client = farm.add_bot(accounts=[], prefix=prefix), farm.client(farm.token("user", "ann"))
    script = "echo $(id -u) $(readlink /proc/self/ns/pid) $TMPDIR"
    spec = TaskSpec(["sh", "-c", f"{script}; sleep 600"], dimensions=f"id={bot.name}")
    try:
        with running(client, spec) as task_id:
            own = wait_until(lambda: client.read_output(task_id)[0]).split()
            assert own[:2] != [b"%d" % os.geteuid(), os.readlink(b"/proc/self/ns/pid")]
            for terminal, path in (None, "/dev/stdout"), (Terminal(), "$(tty)"):
                output = inside(client, task_id, f"{script} >{path}", terminal=terminal)[0]
                assert output.split() == own
    finally:
        bot.stop()


async def test_an_api_reaches_a_peer_at_an_address_that_its_certificate_lacks(farm, tmp_path):
    issue(tmp_path, ["*.api.test"])
    keys = {"tls_cert": tmp_path / "server.pem", "tls_key": tmp_path / "server-key.pem"}
    api = farm.add_api(env={f"SLOTWISE_{name.upper()}": str(path) for name, path in keys.items()})
    peer = own_location(ApiSettings(database_url="unused", **keys), api.address, 0)
    assert peer.certified_name == "api.api.test"

    async def nothing():
        for frame in ():
            yield frame

    try:
        for name, outcome in (
            (peer.certified_name, "the client has gone"),
            ("other.test", "Hostname"),
        ):
            peer.certified_name = name
            call = pass_to_peer(peer, tmp_path / "ca.pem", farm.token("bot"), BotFrame(), nothing())
            with pytest.raises(RefusedError, match=f"(?i){outcome}"):
                await anext(call)
    finally:
        api.kill()
