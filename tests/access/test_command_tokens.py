"""The token that a command gets."""

import os
import sys

import pytest
from google.protobuf.empty_pb2 import Empty

from slotwise.client import Client, SlotwiseError, TaskSpec
from slotwise.v1.admin_pb2 import CreateTokenRequest, RevokeTokenRequest, Token
from slotwise.v1.task_pb2 import Task
from tests.bot.support import sh, until_exists
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def farm(new_farm):
    with new_farm(apis=2) as own:
        yield own


def holder(folder, **options):
    """A task that tells its token, and runs until `go` exists."""
    script = f"echo $SLOTWISE_TOKEN > draft; mv draft token; {until_exists('go')}; rm go"
    return TaskSpec(sh(script), cwd=folder, **options)


def token_in(folder):
    wait_until((folder / "token").exists)
    token = (folder / "token").read_text().strip()
    (folder / "token").unlink()
    return token


def finish(farm, task_id, folder):
    (folder / "go").touch()
    assert farm.client().wait(task_id, timeout=60).state == Task.SUCCEEDED


def caller(client):
    who = client.admin.GetCaller(Empty())
    return who.name, who.role, list(who.namespaces)


def test_a_task_submits_tasks_as_its_submitter(farm, tmp_path):
    slotwise = f"{sys.executable} -Pm slotwise.cli"
    ann = farm.client(farm.token("user", "ann"))
    script = f"{slotwise} submit --name inner -- true && {slotwise} bsub -J inner true"
    outer = ann.wait(ann.submit(TaskSpec(sh(script), cwd=tmp_path)), timeout=120)
    assert outer.state == Task.SUCCEEDED
    inner = farm.sql("SELECT id, user_name FROM task WHERE name = 'inner'")
    assert [user for _, user in inner] == ["ann", "ann"]
    assert all(ann.wait(str(one), timeout=60).state == Task.SUCCEEDED for one, _ in inner)


def test_it_is_never_an_admins_works_on_every_server_and_ends_with_the_attempt(farm, tmp_path):
    admin = farm.client()
    task_id = admin.submit(holder(tmp_path, array="7"))
    token = token_in(tmp_path)
    for api in farm.all("api"):
        with Client(api.address, token) as client:
            assert caller(client) == (admin.user_name(), "user", [])
    command = farm.client(token)
    # The backend answers this one, and checks the token again.
    assert farm.json("bots", token=token)
    with pytest.raises(SlotwiseError, match="role admin"):
        command.admin.CreateToken(CreateTokenRequest(token=Token(name="x", role="admin")))
    with pytest.raises(SlotwiseError, match="a task's token"):
        caller(farm.client(token[:-1] + ("1" if token.endswith("0") else "0")))
    finish(farm, task_id, tmp_path)
    with pytest.raises(SlotwiseError, match="attempt has ended"):
        caller(command)


def test_it_keeps_to_the_limits_of_the_token_that_submitted(farm, tmp_path):
    bob = farm.client(farm.token("user", "bob", ["default", "lab"]))
    outer = bob.submit(holder(tmp_path))
    command = farm.client(token_in(tmp_path))
    assert caller(command) == ("bob", "user", ["default", "lab"])
    with pytest.raises(SlotwiseError, match="confined"):
        command.submit(TaskSpec(["true"], namespace="other"))

    os.mkdir(below := tmp_path / "below")
    inner = command.submit(holder(below))
    finish(farm, outer, tmp_path)
    nested = farm.client(token_in(below))
    assert caller(nested) == ("bob", "user", ["default", "lab"])
    farm.client().admin.RevokeToken(RevokeTokenRequest(id=bob.admin.GetCaller(Empty()).id))
    with pytest.raises(SlotwiseError, match="revoked"):
        caller(nested)
    finish(farm, inner, below)

    (again,) = farm.client().retry(outer).tasks
    assert caller(farm.client(token_in(tmp_path))) == ("bob", "user", ["default"])
    finish(farm, again.id, tmp_path)
