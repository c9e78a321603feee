"""Dimensions as users type them: `os=Linux`, or `os=Linux|Mac` for either."""

from slotwise.common.errors import InputError

LABEL_PREFIX = "label:"
"""What a dimension's key starts with in the Remote Workers protocol."""

SUBMITTERS_PROPERTY = "submitters"
"""The property by which a bot that can't keep submitters apart names those whose tasks it takes."""

BOT_KEY = "id"
"""The key whose value names one bot."""


def parse_dimension(text: str) -> tuple[str, list[str]]:
    key, _, value = text.partition("=")
    values = [part.strip() for part in value.split("|")]
    if not key.strip() or not all(values):
        raise InputError(f"{text[:80]!r} is not a dimension; write KEY=VALUE or KEY=A|B")
    return key.strip(), values
