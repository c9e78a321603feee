from datetime import datetime, timedelta

import pytest

from slotwise.common.errors import InputError
from slotwise.common.moments import parse_future

NOW = datetime(2030, 5, 17, 14, 5).astimezone()


def test_a_time_to_come_is_a_delay_or_the_next_such_moment():
    for text, meant in {
        "+2h": timedelta(hours=2),
        " Now ": timedelta(),
        "18:00": datetime(2030, 5, 17, 18).astimezone(),
        "9:30": datetime(2030, 5, 18, 9, 30).astimezone(),
        "2030-06-01": datetime(2030, 6, 1).astimezone(),
        "2030-06-01t08:00z": datetime.fromisoformat("2030-06-01T08:00Z"),
    }.items():
        assert parse_future(text, NOW) == meant


@pytest.mark.parametrize("text", ["", "2h", "+", "25:00", ":", "soon"])
def test_anything_else_is_refused(text):
    with pytest.raises(InputError):
        parse_future(text, NOW)
