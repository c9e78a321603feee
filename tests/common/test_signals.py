import signal
import sys

import pytest

from slotwise.client import TaskSpec
from slotwise.client.specs import OPTIONS, to_message
from slotwise.common.errors import InputError
from slotwise.common.signals import signal_name


@pytest.mark.skipif(sys.platform != "linux", reason="numbers are read as on Linux")
def test_every_signal_is_read_by_its_number_and_by_its_name():
    for number in signal.valid_signals():
        base, _, offset = signal_name(str(int(number))).partition("+")
        assert getattr(signal, f"SIG{base}") + int(offset or 0) == number
    for name, member in signal.Signals.__members__.items():
        assert signal_name(f" {name.lower()} ") == signal_name(str(member.value))


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        ("usr1", "USR1@1m"),
        (" SIGUSR1 @ 120 ", "USR1@2m"),
        ("Limit:ALL:12+10m", "all:limit:USR2@0s+10m"),
        ("RTMIN+3@1m+30s", "RTMIN+3@1m+30s"),
    ],
)
def test_a_warning_is_shown_as_it_can_be_typed(typed, shown):
    task = to_message(TaskSpec(["go"], signal=typed))
    assert OPTIONS["signal"].show(task) == shown
    assert to_message(TaskSpec(["go"], signal=shown)) == task


@pytest.mark.parametrize("typed", ["USR3", "0", "USR1@", "USR1@soon", "B:USR1", "@2m", "HUP@1@2"])
def test_a_bad_warning_is_refused(typed):
    with pytest.raises(InputError):
        to_message(TaskSpec(["go"], signal=typed))
