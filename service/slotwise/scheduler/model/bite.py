"""The amounts that decide how much of a host's GPUs other jobs could still use."""

from typing import NamedTuple


class Bite(NamedTuple):
    """What a job takes on one host. GPUs are in thousandths."""

    gpus: int
    slots: int
    mem: int
