from types import SimpleNamespace

from slotwise.db import clock


def test_the_clock_keeps_its_best_setting_follows_a_jump_and_expires(monkeypatch):
    steady = SimpleNamespace(now=100.0, monotonic=lambda: steady.now)
    monkeypatch.setattr(clock, "time", steady)
    told = clock.DatabaseClock()
    assert not told.is_set

    told.set(5000.0, asked_at=99.75)
    assert (told.is_set, told.now()) == (True, 5000.0)
    steady.now = 104.0
    told.set(5002.0, asked_at=101.0)
    assert told.now() == 5004.0
    told.set(4000.0, asked_at=103.75)
    assert told.now() == 4000.0
    steady.now = 115.0
    assert not told.is_set
