"""Real scripts' options, on a farm that has the queues, labels and GPUs that they name."""

import os
import shlex

import pytest

from slotwise.v1.pools_pb2 import ApplyFarmRequest
from tests.support.waiting import wait_until

FARM_FILE = """
namespaces: {dv: {labels: {team: dv}}, bio: {labels: {team: bio}}}
queues:
  long: {}
  short: {max_grace: 1m}
  gpu: {}
  brief: {max_time_limit: 1m}
  bio: {namespaces: team=bio}
  dv: {namespaces: team=dv}
"""
SCRIPTS = [
    '-n 4 -R rusage[mem=4000] -W 24:00 -J "qc[1-8]" -q long -o logs/out.%J.%I.txt '
    '-e logs/err.%J.%I.txt -R "span[hosts=1]"',
    "-n 1 -W 12:00 -J segment -N -o %segment.out -N -e %segment.err -q short",
    '-q gpu -J train -n 8 -R "span[hosts=1]" -gpu "num=1:mode=exclusive_process" -W 24:00 '
    '-R "rusage[mem=4GB]" -B -N -o logs/gpu-%J.out -oo latest.out',
    "-o ./logs/reads-%J.log -e ./logs/reads-%J.err -J reads -q long -G team1 -n 1 -M 10000 "
    '-R "select[mem>10000] rusage[mem=10000]" -W 48:00',
    "-nnodes 1 -W 720 -G team1 -e both.txt -o both.txt -J cars -q short",
    '-L /bin/bash -J align -n 10 -R "span[ptile=10]" -R "rusage[mem=2500]" -M 2500 -W 8:00',
    '-q long -W 47:50 -n 16 -a openmp -o logs/p.log -R "span[hosts=1]" -R haswell -J translate',
    "-q 'brief long' -W 5 -u me@example.invalid",
]


@pytest.fixture(scope="module")
def farm(new_farm):
    with new_farm(bots=0) as farm:
        farm.add_bot("--resource", "mem=32G", "--resource", "gpu=1", "-d", "haswell=1", slots=16)
        farm.client().pools.ApplyFarm(ApplyFarmRequest(text=FARM_FILE))
        yield farm


def run(slotwise, farm, *words, **options):
    """Returns the job once it has succeeded, and what bsub said."""
    said = slotwise("bsub", *words, **options)
    job = said.out.split()[1].strip("<>")
    slotwise("wait", "--timeout", "60s", job)
    return farm.client().get(job), said


@pytest.mark.parametrize("options", SCRIPTS)
def test_a_public_script_runs_with_one_line_of_remarks_at_most(slotwise, farm, options):
    job, said = run(slotwise, farm, stdin=f"#!/bin/bash\n#BSUB {options}\ntrue\n")
    assert said.out == f"Job <{job.id}> is submitted to queue <{job.queue}>.\n"
    assert len(said.err.splitlines()) <= 1
    assert ("no effect here: -G" in said.err) == ("-G" in shlex.split(options))


def test_memory_is_reserved_once_for_each_host(slotwise, farm):
    job, _ = run(slotwise, farm, "-n", 8, "-R", "rusage[mem=16000] span[hosts=1]", "true")
    assert job.attempts[0].allocation.hosts[0].resources["mem"] == 16000


def test_a_job_goes_to_the_namespace_that_its_queue_admits(slotwise, farm, monkeypatch):
    monkeypatch.setenv("SLOTWISE_TOKEN", farm.token("user", "alice", ("dv", "bio")))
    for team in "bio", "dv":
        assert run(slotwise, farm, "-q", team, "true")[0].namespace == team


def test_load_indexes_and_lsfs_facts_about_a_host_match(slotwise, farm):
    kind = "LINUX64" if os.uname().machine == "x86_64" else "any"
    load = "ut<=1 && r15s>=0 && r1m>=0 && r15m>=0"
    facts = f"status==ok && server && ncores>0 && type=={kind} && type==local"
    run(slotwise, farm, "-R", f"select[{load} && {facts}] order[ut]", "true")
    job = slotwise("bsub", "-R", "select[ut>1]", "true").out.split()[1].strip("<>")
    wait_until(lambda: "ut>1" in slotwise("bjobs", "-p", job).out)


def test_the_queues_and_hosts_are_listed(slotwise):
    def rows(*words):
        headings, *lines = map(str.split, slotwise(*words).out.splitlines())
        return [dict(zip(headings, line, strict=True)) for line in lines]

    (queue,), (host,), (load,) = rows("bqueues", "gpu"), rows("bhosts", "-w"), rows("lsload")
    assert (queue["QUEUE_NAME"], queue["STATUS"], queue["PEND"]) == ("gpu", "Open:Active", "0")
    assert (host["HOST_NAME"], host["STATUS"], host["MAX"]) == ("bot1", "ok", "16")
    assert 0 <= int(load["ut"].removesuffix("%")) <= 100
    assert "No such queue" in slotwise("bqueues", "other", code=255).err
