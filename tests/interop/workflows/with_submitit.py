"""submitit maps over an array, sees a failure, cancels a job, and resumes one that timed out."""

import time
from pathlib import Path

import submitit
from steps import wait_until


class Patient(submitit.helpers.Checkpointable):
    """It can finish only once it has been saved and started again."""

    runs = 0

    def __call__(self):
        self.runs += 1
        while self.runs < 2:
            time.sleep(1)
        return self.runs


def endless():
    Path("started").touch()
    time.sleep(600)


executor = submitit.AutoExecutor(folder="logs")
assert executor.cluster == "slurm"
doubled = executor.map_array(lambda number: 2 * number, [1, 2])
bad, cancelled = executor.submit(int, "x"), executor.submit(endless)
# It asks to be warned 90 seconds before the limit.
executor.update_parameters(timeout_min=2)
resumed = executor.submit(Patient())

assert [job.result() for job in doubled] == [2, 4]
assert "ValueError" in str(bad.exception())
wait_until(lambda: bad.watcher.get_state(bad.job_id, mode="force") == "FAILED")
wait_until(Path("started").exists)
cancelled.cancel()
assert cancelled.watcher.get_state(cancelled.job_id, mode="force") == "CANCELLED"
assert resumed.result() == 2
assert "this job is timed-out" in resumed.stdout(), resumed.stdout()
wait_until(lambda: resumed.watcher.get_state(resumed.job_id, mode="force") == "COMPLETED")
