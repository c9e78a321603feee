"""`slotwise delete`."""

import hashlib
import os
from contextlib import closing
from pathlib import Path

import pytest

from slotwise.bot.files.deleted_tasks import erase_deleted
from slotwise.bot.files.workdir import WorkDir
from slotwise.bot.settings import BotSettings
from slotwise.client import SlotwiseError, TaskSpec, shipping
from slotwise.common.channels import open_async_channel


def tables_holding(farm, *needles):
    """The tables in which any of the texts is found, as text or as bytes."""
    patterns = [f"%{form}%" for text in needles for form in (text, text.encode().hex())]
    tables = farm.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
    query = "SELECT 1 FROM {} AS row WHERE row::text LIKE ANY(%s) LIMIT 1"
    return {table for (table,) in tables if farm.sql(query.format(f'"{table}"'), patterns)}


def secret():
    """A new text, and the hash of a file that holds it."""
    text = os.urandom(12).hex()
    return text, hashlib.sha256(text.encode()).hexdigest()


def attempts_billed(slotwise):
    return sum(row["attempts"] for row in slotwise.json("usage") if row["user"] == "alice")


@pytest.mark.parametrize("inline_inputs", [100, 0])
def test_nothing_of_a_deleted_array_is_left_but_its_use(slotwise, farm, monkeypatch, inline_inputs):
    monkeypatch.setattr(shipping, "MAX_INLINE_INPUTS", inline_inputs)
    variable, shipped = secret(), secret()
    Path("in").write_text(shipped[0])
    options = ("--array", "1-2", "--env", f"KEY={variable[0]}", "--input", "in", "--collect", "out")
    task_id = slotwise.submit(*options, "sh", "-c", "printf $KEY | tee out")
    slotwise("wait", task_id)
    holders = {"task", "task_result", "output", "file_chunk"}
    assert tables_holding(farm, *variable, *shipped) >= holders
    billed = attempts_billed(slotwise)

    assert f"delete {task_id}" in slotwise("delete", f"{task_id}[1]", code=1).err
    assert slotwise.json("delete", task_id) == {"deleted": [task_id]}

    assert tables_holding(farm, *variable, *shipped) == set()
    for command in ("show", "logs", "retry", "delete"):
        for gone in (task_id, f"{task_id}[1]"):
            assert "there is no task" in slotwise(command, gone, code=1).err
    assert attempts_billed(slotwise) == billed


async def test_a_bot_erases_what_it_kept_of_a_deleted_task(slotwise, farm, tmp_path):
    gone, staying = slotwise.submit("--array", "1", "true"), slotwise.submit("true")
    slotwise("wait", gone)
    slotwise("delete", gone)
    settings = BotSettings(farm.server, farm.token("bot"), "keeping", work_dir=tmp_path / "work")
    with closing(WorkDir(settings)) as work_dir:
        paths = [Path(work_dir.scratch_path(one, 1, None)) for one in (f"{gone}[1]", staying)]
        # A task in a sandbox can make folders of any name beside its own.
        paths += [paths[0].with_name(name) for name in ("stray", "9" * 30 + "-1-0123abcd")]
        for path in paths:
            path.mkdir()
            work_dir.keep(str(path))
        async with open_async_channel(farm.server) as api:
            await erase_deleted(work_dir, api, settings.token)

    assert [path for path in paths if not path.exists()] == paths[:1]


def test_a_shared_file_goes_with_the_last_task_that_has_it(slotwise, farm):
    text, sha256 = secret()
    Path("in").write_text(text)
    ids = []
    for _ in range(3):
        ids.append(slotwise.submit("--input", "in", "--collect", "in", "true"))
        slotwise("wait", ids[-1])

    slotwise("delete", ids[0], ids[2])
    slotwise("fetch", ids[1], "-o", "got")
    assert Path("got/in").read_text() == text

    slotwise("delete", ids[1])
    assert tables_holding(farm, text, sha256) == set()


def test_a_file_that_was_just_uploaded_for_another_task_is_spared(slotwise, farm):
    Path("in").write_text(secret()[0])
    task_id = slotwise.submit("--input", "in", "true")
    slotwise("wait", task_id)
    client = farm.client(farm.token("user", "alice"))
    (prepared,) = client.prepare([TaskSpec(["cat", "in"], inputs="in")])

    slotwise("delete", task_id)

    slotwise("wait", client.submit(prepared))


def test_only_its_owner_or_an_admin_deletes_a_task_that_nothing_needs(slotwise, farm):
    task_id = slotwise.submit("--hold", "true")
    assert "has not ended" in slotwise("delete", task_id, code=1).err
    dependant = slotwise.submit("--hold", "--after-any", task_id, "true")
    slotwise("cancel", task_id)
    assert f"task {dependant} depends on" in slotwise("delete", task_id, code=1).err
    slotwise("release", dependant)
    slotwise("wait", dependant)

    with pytest.raises(SlotwiseError, match="only alice or an admin"):
        farm.client(farm.token("user", "bob")).delete(task_id)
    farm.client().delete(task_id)

    assert slotwise.json("show", dependant)["state"] == "SUCCEEDED"
    assert "Deleted task" in slotwise("delete", task_id, dependant, code=1).err
    assert farm.json("check")["ok"]
