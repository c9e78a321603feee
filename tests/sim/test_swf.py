import gzip
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slotwise.common.errors import InputError
from slotwise.sim.swf import load_swf
from tests.support.simulation import moments, slotwise

NASA = Path(__file__).parents[3] / "shared/data/NASA-iPSC.swf.gz"


def job(number, at, runs, allocated, asked, limit, user=1, status=1):
    return (
        f"{number} {at} -1 {runs} {allocated} -1 -1 {asked} {limit} -1 {status} {user}" + 6 * " -1"
    )


JOBS = [
    job(1, 0, 100, 1, 4, 60),
    job(2, 10, 20, 2, -1, -1, user=7),
    job(3, 10, 0, 1, 1, 10),
    job(4, 10, 5, -1, -1, 10),
    job(5, 10, 5, 5, 5, 10),
]
LOG = "\n".join(["; MaxProcs: 4", *JOBS, ""])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("log.swf", LOG.encode()),
        ("LOG.SWF.GZ", gzip.compress(LOG.encode())),
        ("log.swf", ("\ufeff" + LOG.replace(" ", " \t").replace("\n", "\r\n\r\n")).encode()),
        ("log.swf", b"; Caf\xe9\n" + LOG.encode()),
    ],
    ids=["plain", "gzip", "windows", "latin-1"],
)
def test_a_log_runs_with_its_widths_and_limits(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    lines = slotwise("sim", tmp_path / name, "--json").lines
    assert [line["hosts"]["machine"] for line in lines if line["event"] == "start"] == [4, 2]
    assert moments(lines, "end") == [(60, "1"), (80, "2")]
    assert (lines[-1]["tasks"], lines[-1]["skipped"], lines[-1]["max_wait"]) == (2, 3, 50)


@pytest.mark.parametrize("whole_at", [None, 0, 3], ids=["parts alone", "whole first", "whole last"])
@pytest.mark.parametrize("later_submit", [-1, 5])
@pytest.mark.parametrize("last_status", [3, 4])
def test_a_job_in_three_parts_is_one_job(tmp_path, whole_at, later_submit, last_status):
    parts = [(5, 10, 2), (later_submit, 20, 2), (later_submit, 30, last_status)]
    lines = [job(1, at, runs, 2, 2, -1, status=status) for at, runs, status in parts]
    if whole_at is not None:
        lines.insert(whole_at, job(1, 5, 60, 2, 2, -1))
    (tmp_path / "log.swf").write_text("\n".join(["; MaxProcs: 4", *lines, job(2, 6, 1, 1, 1, -1)]))
    told = slotwise("sim", tmp_path / "log.swf", "--json").lines
    assert moments(told, "end") == [(7, "2"), (65, "1")]
    assert (told[-1]["tasks"], told[-1]["skipped"]) == (2, 0)


def test_skipped_jobs_are_counted_by_cause(tmp_path):
    (tmp_path / "log.swf").write_text(LOG)
    workload = load_swf(tmp_path / "log.swf")
    assert workload.skipped == {"no run time": 1, "no width": 1, "wider than the machine": 1}
    assert [task.job.shape.user for task in workload.arrivals] == ["1", "7"]
    assert "wider than the machine" in slotwise("sim", tmp_path / "log.swf").err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("6 10 -1 5", "18 numbers"),
        (job(6, 10, "five", 1, 1, 10), "field 4, 'five', is not a number"),
        (job(6, 10, "nan", 1, 1, 10), "out of range"),
        (job(6, "1e30", 5, 1, 1, 10), "out of range"),
        (job(6, -1, 5, 1, 1, 10), "submit time"),
        ("; MaxProcs: many", "MaxProcs"),
        pytest.param("1" * 20_000, "characters long", id="long"),
    ],
)
def test_a_damaged_line_is_named_by_its_number(tmp_path, line, cause):
    (tmp_path / "log.swf").write_text(LOG + line)
    with pytest.raises(InputError, match=f"^line 7: .*{cause}"):
        load_swf(tmp_path / "log.swf")


def test_a_log_needs_its_size_and_whole_gzip_data(tmp_path):
    (tmp_path / "a.swf").write_text(JOBS[0])
    (tmp_path / "b.swf.gz").write_bytes(gzip.compress(LOG.encode())[:-12])
    assert "MaxProcs" in slotwise("sim", tmp_path / "a.swf").err
    assert "gzip data is damaged" in slotwise("sim", tmp_path / "b.swf.gz").err


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.integers(0, len(LOG)), st.binary(max_size=8))
def test_any_bytes_give_a_workload_or_a_refusal(tmp_path_factory, position, inserted):
    path = tmp_path_factory.getbasetemp() / "any.swf"
    path.write_bytes(LOG[:position].encode() + inserted + LOG[position:].encode())
    try:
        assert len(load_swf(path).arrivals) <= len(JOBS)
    except InputError as error:
        assert str(error).isprintable()


@pytest.mark.skipif(not NASA.exists(), reason="needs the outside data")
def test_every_job_of_a_real_log_is_kept_or_counted():
    workload = load_swf(NASA)
    assert len(workload.arrivals) + sum(workload.skipped.values()) == 18_239
