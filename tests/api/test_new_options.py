"""What the service does with a task option that it has no code for."""

import pytest

from slotwise.server.errors import RefusedError
from slotwise.tasks.store import abridging
from slotwise.tasks.submit import validation
from slotwise.v1.task_pb2 import Task


def test_every_option_that_is_not_listed_as_public_is_private():
    assert {"env", "inputs"} <= abridging.PRIVATE_OPTIONS
    task = Task(command=["make"], name="n", env={"KEY": "secret"}, inputs=[{"path": "a"}], id="7")

    for shorter in (abridging.without_private_fields, abridging.outline_of):
        assert shorter(task) == Task(command=["make"], name="n", id="7")
    assert task.env == {"KEY": "secret"}


@pytest.mark.parametrize(
    ("option", "good", "bad"),
    [
        ("cwd", "/work", "a\0b"),
        ("tags", ["a"], ["a", "\0"]),
        ("env", {"A": "b"}, {"A": "\0"}),
        ("grace", {"seconds": 1}, {"seconds": -1}),
        ("slices", [{"slots": 2}], [{"expire": {"seconds": 10**11}}]),
    ],
)
def test_an_option_without_a_check_is_checked_by_its_type(monkeypatch, option, good, bad):
    monkeypatch.delitem(validation._CHECKS, option)

    validation.check_task(Task(command=["true"], **{option: good}))
    with pytest.raises(RefusedError) as refusal:
        validation.check_task(Task(command=["true"], **{option: bad}))
    assert refusal.value.field == f"task.{option}"


def test_an_option_of_another_version_is_refused_rather_than_dropped():
    task = Task(command=["true"])
    task.MergeFromString(b"\xc0\x01\x01")  # Field 24, set to true.

    with pytest.raises(RefusedError, match="does not know its field 24"):
        validation.check_task(task)
