"""Snakemake sees one job fail, and cancels another when it is interrupted."""

import signal
import subprocess
import sys
from pathlib import Path

from steps import FRONT_END, wait_until

REPORTED_FAILURE = {"lsf": "LSF status is: 'EXIT'", "slurm": "SLURM status is: 'FAILED'"}[FRONT_END]

Path("Snakefile").write_text("""
rule bad:
    output: "never"
    shell: "exit 3"

rule endless:
    output: "nor-this"
    shell: "touch started; sleep 600"
""")
# Interrupted during a poll, Snakemake cancels nothing. This makes a file exist between its polls.
WATCHED = """
from pathlib import Path
from snakemake.cli import main
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor

async def sleep(self, real=RemoteExecutor.sleep):
    Path("between-polls").touch()
    await real(self)
    Path("between-polls").unlink()

RemoteExecutor.sleep = sleep
main()
"""

log = Path("log")
options = ["--executor", FRONT_END, "--jobs", "2", "--keep-going"]
command = [sys.executable, "-c", WATCHED, *options, "never", "nor-this"]
with log.open("w") as stream, subprocess.Popen(command, stdout=stream, stderr=stream) as snakemake:

    def has_failed_and_started():
        assert snakemake.poll() is None, log.read_text()
        return REPORTED_FAILURE in log.read_text() and Path("started").exists()

    wait_until(has_failed_and_started)
    wait_until(Path("between-polls").exists)
    snakemake.send_signal(signal.SIGINT)
print(log.read_text())
assert snakemake.returncode != 0
