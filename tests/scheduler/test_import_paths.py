"""Plugins outside this repository import these names from these modules."""

import importlib

import pytest

PATHS = {
    "events": ["Allocation", "Job", "Shape"],
    "plugins.api": ["Ask", "History", "Hosts", "Plugin", "Run", "Shortage"],
    "pool.hosts": ["Scores"],
    "request.model": ["Member"],
}


@pytest.mark.parametrize("path", PATHS)
def test_what_plugins_import_stays_where_it_was(path):
    module = importlib.import_module(f"slotwise.scheduler.{path}")
    assert [name for name in PATHS[path] if not hasattr(module, name)] == []
