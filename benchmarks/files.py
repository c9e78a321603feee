"""What it costs to ship a project, and what output costs PostgreSQL when there is a store."""

import shutil
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path

from benchmarks.farm import Farm, running_farm
from benchmarks.figures import Figure, ratio
from benchmarks.postgres import Postgres
from slotwise.client import Task, TaskSpec
from tests.support.s3 import running_s3

FILES = 20_000
FILE_BYTES = 1000
OUTPUT_BYTES = 2**30

_FILES_PER_FOLDER = 100
_LOG_POSITION = "SELECT (pg_current_wal_insert_lsn() - '0/0')::bigint"


async def shipping(postgres: Postgres, count: int) -> AsyncIterator[Figure]:
    tar = Figure(f"Copy {FILES:,} small files with tar | tar", [], "s")
    first = Figure(f"Ship {FILES:,} small files, until the task has ended", [], "s")
    repeat = Figure("Ship them again", [], "s")
    sent = Figure("Content that the repeat sends to the API", [], "files", at_most=0)
    async with running_farm(postgres, real_slots=1) as farm:
        for _ in range(count):
            with tempfile.TemporaryDirectory() as folder:
                project = _new_project(Path(folder))
                tar.runs.append(_tar_seconds(project))
                spec = TaskSpec(["true"], inputs=project)
                first.runs.append(await _run_seconds(farm, spec))
                between = await farm.value("SELECT now()")
                repeat.runs.append(await _run_seconds(farm, spec))
                # Any upload touches its file, even if the content is already stored.
                touched = """SELECT count(*) FROM file WHERE touched_at > %s
                    AND NOT EXISTS (SELECT FROM file_list WHERE sha256 = file.sha256)"""
                sent.runs.append(await farm.value(touched, between))
    for figure in (tar, first, ratio("Shipping over tar", first, tar, at_most=10), repeat, sent):
        yield figure


async def log_growth(postgres: Postgres, count: int) -> AsyncIterator[Figure]:
    name = f"PostgreSQL's log for {OUTPUT_BYTES >> 20:,} MiB of output, with a store"
    if not (minio := shutil.which("minio")):
        yield Figure(name, [], note="not measured: `make tools` fetches minio")
        return
    growth = Figure(name, [], "MB", at_most=20)
    # Random bytes, which PostgreSQL could not compress.
    spec = TaskSpec(["head", "-c", str(OUTPUT_BYTES), "/dev/urandom"])
    with running_s3(minio) as s3:
        async with running_farm(postgres, real_slots=1, **s3.settings("bench")) as farm:
            for _ in range(count):
                before = await farm.value(_LOG_POSITION)
                await _run_seconds(farm, spec)
                growth.runs.append((await farm.value(_LOG_POSITION) - before) / 1e6)
    yield growth


def _new_project(folder: Path) -> Path:
    """Every file differs from every other, and from those of earlier runs."""
    project = folder / "project"
    for number in range(FILES):
        path = project / str(number // _FILES_PER_FOLDER) / f"{number}.c"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{path}\n".ljust(FILE_BYTES, "x"))
    return project


def _tar_seconds(project: Path) -> float:
    copy = project.with_name("copy")
    copy.mkdir()
    began = time.monotonic()
    subprocess.run(["sh", "-c", 'tar -cC "$0" . | tar -xC "$1"', project, copy], check=True)
    return time.monotonic() - began


async def _run_seconds(farm: Farm, spec: TaskSpec) -> float:
    began = time.monotonic()
    task = await farm.client.wait(await farm.client.submit(spec))
    assert task.state == Task.SUCCEEDED, task.message
    return time.monotonic() - began
