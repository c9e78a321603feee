"""Snakemake sees one job fail, and cancels another when it is interrupted."""

import signal
import subprocess
import time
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
log = Path("log")
command = ["snakemake", "--executor", FRONT_END, "--jobs", "2", "--keep-going", "never", "nor-this"]
with log.open("w") as stream, subprocess.Popen(command, stdout=stream, stderr=stream) as snakemake:

    def has_failed_and_started():
        assert snakemake.poll() is None, log.read_text()
        return REPORTED_FAILURE in log.read_text() and Path("started").exists()

    wait_until(has_failed_and_started)
    # It reports the failure from inside a poll, during which it would cancel nothing. The end of a
    # poll leaves no trace to wait for, and the next one is many seconds away.
    time.sleep(6)
    snakemake.send_signal(signal.SIGINT)
print(log.read_text())
assert snakemake.returncode != 0
