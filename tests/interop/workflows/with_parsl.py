"""Parsl runs two apps in a block and cancels it, and gives up on a block that fails."""

import parsl
from parsl.executors import HighThroughputExecutor
from parsl.executors.errors import BadStateException
from parsl.providers import LSFProvider, SlurmProvider
from steps import FRONT_END

PROVIDER = {"lsf": LSFProvider, "slurm": SlurmProvider}[FRONT_END]


@parsl.python_app(executors=["good"])
def double(number):
    return 2 * number


@parsl.python_app(executors=["bad"])
def stranded():
    pass


executors = [
    HighThroughputExecutor(label="good", provider=PROVIDER()),
    HighThroughputExecutor(label="bad", provider=PROVIDER(worker_init="exit 3")),
]
with parsl.load(parsl.Config(executors=executors, usage_tracking=0)):
    failure = stranded()
    assert double(double(3)).result() == 12
    assert isinstance(failure.exception(), BadStateException), failure.exception()
