"""The parts of passing files on that need no farm."""

import os
from contextlib import nullcontext

import pytest

from slotwise.bot.files.layout import LayoutError, lay_out
from slotwise.bot.files.task_caches import TaskCaches, loan_for
from slotwise.remoteworkers.worker_pb2 import Worker
from slotwise.server.errors import RefusedError
from slotwise.tasks.files.digests import _NO_BEARING, digest_of
from slotwise.tasks.store.abridging import OUTPUT_FIELDS
from slotwise.tasks.submit.scratch_rules import check_scratch_options
from slotwise.v1.files_pb2 import CarriedFiles
from slotwise.v1.task_pb2 import File, Task

LINK = File(path="a", kind=File.LINK, target=".")


def plain(path):
    return File(path=path, sha256="0" * 64)


def test_every_option_counts_for_reuse_unless_it_is_listed():
    examples = {str: "x", int: 1, bool: True}
    for field in Task.DESCRIPTOR.fields:
        if field.number in OUTPUT_FIELDS or field.name == "array":
            continue
        task = Task()
        value = getattr(task, field.name)
        if type(value) in examples:
            setattr(task, field.name, examples[type(value)])
        elif hasattr(value, "SetInParent"):
            value.SetInParent()
        elif hasattr(value, "add"):
            value.add()
        elif hasattr(value, "append"):
            value.append("x" if field.type == field.TYPE_STRING else 1)
        else:
            value["x"]
        counts = digest_of(task, []) != digest_of(Task(), [])
        assert counts == (field.name not in _NO_BEARING), field.name


@pytest.mark.parametrize("field", ["name", "queue", "submit_dir"])
def test_a_field_counts_for_reuse_once_a_template_shows_it(field):
    text = f"a/%{{{field}:3}}"
    for options in (
        {"stdin_file": text},
        {"stderr_file": {"path": text}},
        {"env_templates": {"A": {"text": text}}},
    ):
        assert len({digest_of(Task(**options, **{field: one}), []) for one in "ab"}) == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"stdin_file": "%{submit_dir}/in", "submit_dir": "/home"}, "outside the scratch"),
        ({"stdout_file": {"path": "%{name}/out"}, "name": ".."}, "outside the scratch"),
        ({"stdin_file": "%{name}.in", "name": "a"}, None),
        ({"image": "/shared/tool.sif"}, "outside the scratch"),
        ({"image": "oci-archive:../tool.tar"}, "outside the scratch"),
        ({"image": "python:3.13"}, "could change unseen"),
        ({"image": "oras://host/tool.sif"}, "could change unseen"),
        ({"image": "python@sha256:" + "0" * 64}, None),
        ({"image": "docker-archive:tool.tar"}, None),
        ({"image": "tool.sif"}, None),
    ],
)
def test_reuse_is_refused_for_what_the_farm_cannot_see(options, cause):
    with pytest.raises(RefusedError, match=cause) if cause else nullcontext():
        check_scratch_options(Task(reuse=True, inputs=[plain("a")], **options))


@pytest.mark.parametrize(
    ("task", "carried"),
    [
        (Task(caches={"c": "a/b"}), {}),
        (Task(caches={"c": "a"}), {}),
        (Task(checkpoint="a/b"), {}),
        (Task(), {"passed": [plain("a/b")]}),
        (Task(), {"passed": [plain("../b")]}),
        (Task(checkpoint="b"), {"checkpoint": [File(path="b/c", kind=File.LINK, target="../..")]}),
    ],
)
def test_nothing_is_put_through_a_link_or_outside(task, carried):
    with pytest.raises(LayoutError):
        lay_out(task, [LINK], CarriedFiles(**carried))


def test_a_folder_that_was_shipped_empty_may_gain_files():
    inputs = [File(path="out", kind=File.FOLDER)]
    assert lay_out(Task(), inputs, CarriedFiles(passed=[plain("out/a")])) == [plain("out/a")]


async def test_a_cache_serves_one_task_at_a_time_and_the_oldest_goes_first(tmp_path):
    folder, room = tmp_path / "caches", 9
    caches = TaskCaches(folder, lambda: len(os.listdir(folder)) > room)
    caches.advertise_in(worker := Worker(devices=[{}]))

    def lend(name):
        (scratch := tmp_path / os.urandom(4).hex()).mkdir()
        (scratch / "c").mkdir()
        caches.lend(loan := loan_for(Task(caches={name: "c"}), None), str(scratch))
        found = os.listdir(scratch / "c")
        (scratch / "c" / f"{name}{len(found)}").touch()
        return sorted(found), loan, str(scratch)

    for name in "abc":
        await caches.take_back(*lend(name)[1:])
    warm, cold = lend("a"), lend("a")
    assert (warm[0], cold[0]) == (["a0"], [])
    assert cold[1].notices == ["another task had the cache, so 'c' started empty"]
    await caches.take_back(*warm[1:])
    await caches.take_back(*cold[1:])

    room = 2
    await caches.trim()
    assert len(worker.devices[0].properties) == 2
    caches = TaskCaches(folder, lambda: False)
    assert [lend(name)[0] for name in "abc"] == [["a0", "a1"], [], ["c0"]]
