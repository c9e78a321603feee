from types import SimpleNamespace

import pytest

from slotwise.bot.running.templates import AttemptFacts
from slotwise.v1.scheduling_pb2 import Placement
from slotwise.v1.task_pb2 import Task, Template


def facts(slots):
    placement = Placement(rank=1)
    for host, count in slots.items():
        placement.allocation.hosts.add(host=host, resources={"slots": count})
    task = Task(name="%J", user="pat")
    attempt = SimpleNamespace(task=task, task_id="12[7]", number=2, placement=placement)
    return AttemptFacts(attempt, "a")


@pytest.mark.parametrize(
    ("text", "repeat", "expected"),
    [
        ("%{number:4}_%I.%{host}.%{rank}.%{user}", Template.ONCE, "0012_7.a.1.pat"),
        ("%{attempt} %{restarts} %{host_count} %{host_slots}", Template.ONCE, "2 1 2 1"),
        ("%{name} %{percent}J %{unknown} 5%", Template.ONCE, "%J %J %{unknown} 5%"),
        ("%{host}:%{host_slots}", Template.EACH_HOST, "b:2,a:1"),
        ("%{rank}", Template.EACH_SLOT, "0,0,1"),
    ],
)
def test_templates_are_filled_in(text, repeat, expected):
    template = Template(text=text, repeat=repeat, separator=",")
    assert facts({"b": 2, "a": 1}).variable(template) == expected


def test_a_value_that_linux_would_refuse_is_empty():
    template = Template(text="%{host}", repeat=Template.EACH_SLOT, separator=" ")
    assert len(facts({"b": 49_999, "a": 1}).variable(template)) == 99_999
    assert facts({"b": 50_000, "a": 1}).variable(template) == ""
