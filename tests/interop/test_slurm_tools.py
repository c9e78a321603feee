"""Workflow tools, unmodified and with their default settings, run through Slurm's commands."""

import pytest

from tests.interop.workflows.stage import run_workflows

pytestmark = pytest.mark.timeout(720)

# The states in which each leaves its jobs.
STATES = {
    "snakemake": {"FAILED", "CANCELLED"},
    "snakemake_head": {"SUCCEEDED"},
    "dask": {"FAILED", "CANCELLED"},
    "parsl": {"FAILED", "CANCELLED"},
    # Its script keeps the command's exit code in a file, and itself exits 0.
    "psij": {"SUCCEEDED", "CANCELLED"},
    "toil": {"SUCCEEDED", "FAILED", "CANCELLED"},
    "submitit": {"SUCCEEDED", "FAILED", "CANCELLED"},
}


@pytest.fixture(scope="module")
def outcomes(new_database, tmp_path_factory, request):
    items = (item for item in request.session.items if item.module is request.module)
    chosen = [item.callspec.params["name"] for item in items]
    with new_database() as url:
        return run_workflows("slurm", chosen, url, tmp_path_factory.mktemp("slurm"))


@pytest.mark.parametrize("name", STATES)
def test_a_tool_runs_its_workflow(outcomes, name):
    outcome = outcomes[name]
    assert outcome["exit_code"] == 0, outcome["output"]
    states = {task["state"] for task in outcome["tasks"]}
    # A worker that is told to leave may do so before its job is cancelled.
    assert STATES[name] <= states <= STATES[name] | {"SUCCEEDED"}, outcome
    if name == "dask":
        assert {task["mem_limit_mib"] for task in outcome["tasks"]} == {954}
    if name == "snakemake_head":
        assert len(outcome["tasks"]) == 3
