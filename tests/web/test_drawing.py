import re
from datetime import UTC, datetime

from slotwise.common.times import to_timestamp
from slotwise.v1.admin_pb2 import Usage
from slotwise.v1.task_pb2 import Attempt
from slotwise.web.history import draw_history
from slotwise.web.store import Link, Point
from slotwise.web.usage_page import Idler, most_idle, stack_bars
from slotwise.web.wording import hosts, with_code
from slotwise.web.workflow import lay_out


def line_count(ages, span_seconds):
    chart = draw_history([Point(age, age, 0.5, 1, 0) for age in ages], span_seconds)["Backlog"]
    return len(re.findall('fill="none"', chart))


def test_a_chart_breaks_at_an_outage_however_often_the_backend_samples():
    assert line_count(range(900, 0, -15), 900) == 1
    assert line_count([*range(900, 600, -15), *range(300, 0, -15)], 900) == 2
    assert line_count(range(3600, 0, -120), 3600) == 1
    assert line_count([20_000, 10], 21_600) == 2
    assert line_count([10], 900) == 1


def test_a_task_stands_to_the_right_of_all_that_it_waits_for():
    pairs = [(9, 2), (9, 3), (3, 4), (2, 5), (4, 1), (9, 1)]
    places = lay_out([1, 2, 3, 4, 5, 9], [Link(*pair, "SUCCESS") for pair in pairs])
    assert places == {9: (0, 0), 2: (1, 0), 3: (1, 1), 5: (2, 0), 4: (2, 1), 1: (3, 0)}


def test_a_days_column_stacks_the_large_groups_and_sums_the_rest():
    days = [datetime(2030, 1, day, tzinfo=UTC) for day in (1, 2)]
    rows = [
        Usage.Row(user=user, slot_hours=hours, start_time=to_timestamp(days[day]))
        for day, user, hours in [(0, "b", 2), (0, "a", 5), (0, "c", 1), (0, "d", 1), (1, "b", 3)]
    ]
    bars = stack_bars(rows, days, "user", lambda row: row.slot_hours, {"a": "red", "b": "blue"})
    assert [(bar.day, bar.name, bar.below, bar.hours) for bar in bars] == [
        (0, "a", 0, 5),
        (0, "b", 5, 2),
        (0, None, 7, 2),
        (1, "b", 0, 3),
    ]


def test_only_those_who_leave_much_unused_are_named():
    users = [("thrifty", 1000, 100), ("tiny", 0.5, 0.5), ("some", 10, 6), ("most", 200, 190)]
    assert [one.user for one in most_idle(Idler(*user) for user in users)] == ["most", "some"]


def test_a_gang_is_on_all_of_its_hosts():
    assert hosts(Attempt(bot="a", allocation={"hosts": [{"host": "a"}, {"host": "b"}]})) == [
        "a",
        "b",
    ]
    assert hosts(Attempt(bot="a")) == ["a"]


def test_a_command_in_a_warning_is_code_and_the_rest_stays_text():
    assert with_code("\x1b[1m<i>: see `ls <b>`, `") == "&lt;i&gt;: see <code>ls &lt;b&gt;</code>, `"
