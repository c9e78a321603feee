"""What a task takes along from the process that submits it."""

import os

import pytest

from slotwise.client.specs import TaskSpec, to_message
from slotwise.common.errors import InputError

SHELL = {"PATH": "/venv/bin", "LANG": "de_DE.UTF-8", "API_KEY": "k", "OMP_NUM_THREADS": "4"}
OF_THIS_HOST = {"HOME": "/h", "TMPDIR": "/t", "SSH_AUTH_SOCK": "/s", "DISPLAY": "localhost:10.0"}
TOKENS = {"SLOTWISE_TOKEN": "one-token", "HEADER": "Bearer one-token", "FARM": "other-token"}


def submitted(monkeypatch, more=None, **options):
    with monkeypatch.context() as patch:
        patch.setattr("os.environ", SHELL | OF_THIS_HOST | TOKENS | (more or {}))
        return to_message(TaskSpec(["go"], **options), "other-token")


def test_only_what_chooses_programs_and_language_goes_unasked(monkeypatch):
    task = submitted(monkeypatch)
    assert (task.submit_env, task.env) == ({"PATH": "/venv/bin", "LANG": "de_DE.UTF-8"}, {})
    assert not submitted(monkeypatch, export="none").submit_env


def test_export_all_leaves_out_tokens_and_what_is_true_only_here(monkeypatch):
    task = submitted(monkeypatch, export=" ALL", env={"LANG": "C"})
    assert task.env == SHELL | {"LANG": "C"}
    assert submitted(monkeypatch, {"DISPLAY": "desk:0"}, export="all").env["DISPLAY"] == "desk:0"
    in_a_task = {"SLOTWISE_HOST_SLOTS": "2,4", "SLOTWISE_RANK": "1"}
    assert "OMP_NUM_THREADS" not in submitted(monkeypatch, in_a_task, export="all").env


def test_a_bad_export_is_refused_by_name(monkeypatch):
    with pytest.raises(InputError, match="all or none"):
        submitted(monkeypatch, export="PATH")
    with pytest.raises(InputError, match="'ODD' is not UTF-8"):
        submitted(monkeypatch, {"ODD": os.fsdecode(b"\xff")}, export="all")
