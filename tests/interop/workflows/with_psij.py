"""PSI/J follows a job that succeeds, one that fails, and one that it cancels."""

from pathlib import Path

from psij import Job, JobExecutor, JobSpec, JobState
from steps import FRONT_END, wait_until

# Its LSF executor has no state for a job that was killed.
CANCELLED = {"lsf": JobState.FAILED, "slurm": JobState.CANCELED}[FRONT_END]

executor = JobExecutor.get_instance(FRONT_END)


def submit(line):
    job = Job(JobSpec(executable="/bin/sh", arguments=["-c", line], directory=Path.cwd()))
    executor.submit(job)
    return job


good, bad, endless = map(submit, ["echo hello > word", "exit 3", "touch started; sleep 600"])
assert good.wait().state == JobState.COMPLETED, good.status
assert Path("word").read_text() == "hello\n"
assert (bad.wait().state, bad.status.exit_code) == (JobState.FAILED, 3), bad.status
wait_until(Path("started").exists)
endless.cancel()
assert endless.wait().state == CANCELLED, endless.status
