"""Reads a farm file."""

from collections.abc import Callable

from slotwise.common.errors import FieldError
from slotwise.common.yamlfile import load_yaml
from slotwise.farmfile.model import Farm

MAX_FARM_FILE_BYTES = 2**20


def load_farm(content: str | bytes, *checks: Callable[[Farm], None]) -> Farm:
    """Raises `InputError` with the line at fault, also for a `FieldError` from any of `checks`."""
    document = load_yaml(content, max_bytes=MAX_FARM_FILE_BYTES)
    farm = document.validate(Farm)
    try:
        for check in checks:
            check(farm)
    except FieldError as error:
        raise document.error(str(error), error.path) from None
    return farm
