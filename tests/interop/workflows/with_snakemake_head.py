"""Snakemake runs as a job itself, and from there submits the two steps of a workflow."""

import subprocess
from pathlib import Path

from steps import FRONT_END

SUBMIT_AND_WAIT = {
    "lsf": ["bsub", "-K", "-J", "head", "-o", "log"],
    "slurm": ["sbatch", "--wait", "-J", "head", "-o", "log"],
}[FRONT_END]

Path("Snakefile").write_text("""
rule shout:
    input: "word"
    output: "loud"
    shell: "tr a-z A-Z < {input} > {output}"

rule word:
    output: "word"
    shell: "echo hello > {output}"
""")
script = f"#!/bin/sh\nsnakemake --executor {FRONT_END} --jobs 2\n"
head = subprocess.run(SUBMIT_AND_WAIT, input=script, text=True)
print(Path("log").read_text())
assert head.returncode == 0
assert Path("loud").read_text() == "HELLO\n"
