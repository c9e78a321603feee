"""Toil runs three workflows at once: one finishes, one fails, and one is interrupted."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from steps import FRONT_END, wait_until


def double(number):
    return 2 * number


def good(job):
    return job.addChildFn(double, 21).rv()


def bad(job):
    os._exit(3)


def endless(job, marker):
    Path(marker).touch()
    time.sleep(600)


def lead(name):
    from toil.common import Toil
    from toil.job import Job

    options = Job.Runner.getDefaultOptions(f"store-{name}")
    options.batchSystem = FRONT_END
    arguments = [os.path.abspath("started")] if name == "endless" else []
    with Toil(options) as toil:
        print("result", toil.start(Job.wrapJobFn(globals()[name], *arguments)))


def start(name):
    with open(name, "w") as log:
        return subprocess.Popen([sys.executable, __file__, FRONT_END, name], stdout=log, stderr=log)


def log_at_end(leader):
    leader.wait()
    print(text := Path(leader.args[-1]).read_text())
    return text


def main():
    finishing, failing, interrupted = map(start, ["good", "bad", "endless"])
    wait_until(lambda: Path("started").exists() or interrupted.poll() is not None)
    interrupted.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in log_at_end(interrupted)
    assert "result 42" in log_at_end(finishing)
    assert "failed with exit value 3" in log_at_end(failing) and failing.returncode


if __name__ == "__main__":
    lead(sys.argv[2]) if sys.argv[2:] else main()
