"""A task that the first schema holds with LSF's variables asked for still gets them."""

from pathlib import Path

import psycopg

from slotwise.db.migrate import migrate
from slotwise.v1.task_pb2 import Task
from tests.support.databases import scratch_database
from tests.support.farm import running_farm
from tests.upgrades.test_upgrades import SETTINGS

LSF_ENVIRONMENT = b"\xc0\x01\x01"  # Field 24, set to true.
SCRIPT = (
    'echo "$LSB_JOBID|$LSB_JOBINDEX|$LSB_JOBNAME|$LSB_QUEUE|$LSB_DJOB_NUMPROC|'
    '$LSB_MAX_NUM_PROCESSORS|$LSB_MCPU_HOSTS|$LSB_HOSTS|$LS_SUBCWD"'
)


def test_stored_lsf_tasks_run_as_they_did(postgres_url, tmp_path):
    ids = {}
    with scratch_database(postgres_url) as (_, url):
        with psycopg.connect(url) as connection:
            connection.execute(Path(__file__).with_name("schema-0001.sql").read_bytes())
            for number, stored in connection.execute("SELECT id, spec FROM public.task").fetchall():
                task = Task.FromString(stored)
                if task.name not in ("pending", "waiting"):
                    continue
                ids[task.name] = number
                task.command[:] = ["sh", "-c", SCRIPT]
                task.submit_dir, task.cwd = "/from", f"{tmp_path}/%J.%I"
                task.stdout_file.path = "%{name}.%J"
                if task.name == "waiting":
                    # This one is large enough to be abridged, and has no name.
                    task.command.append("%J" + "x" * 50_000)
                    task.name = ""
                connection.execute(
                    "UPDATE public.task SET spec = %s WHERE id = %s",
                    (task.SerializeToString() + LSF_ENVIRONMENT, number),
                )
        migrate(url)
        with psycopg.connect(url) as connection:
            forms = connection.execute("SELECT spec, outline, summary FROM task").fetchall()
        assert any(outline for _, outline, _ in forms)
        assert not any(LSF_ENVIRONMENT in form for row in forms for form in row if form)

        with running_farm(url, bots=0, settings=SETTINGS) as farm:
            farm.add_bot(name="b")
            farm.cli("wait", *map(str, ids.values()))
            element = farm.json("ls", str(ids["pending"]))[0]["id"]

    array, large, index = ids["pending"], ids["waiting"], element[:-1].partition("[")[2]
    rest = "default|1|1|b 1|b|/from\n"
    written = (tmp_path / f"{array}.{index}" / f"%{{name}}.{array}").read_text()
    assert written == f"{array}|{index}|pending[{index}]|{rest}"
    written = (tmp_path / f"{large}.0" / f"%{{name}}.{large}").read_text()
    assert written == f"{large}|0|%J{'x' * 198}|{rest}"
