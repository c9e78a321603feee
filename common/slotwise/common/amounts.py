"""Amounts in the API's messages.

A field of amounts, such as `used`, holds whole numbers, and rounds part of a GPU up. The field
beside it, such as `exact_used`, then has the true amount.
"""

import math
from collections.abc import Mapping
from typing import Any


def store_amounts(message: Any, field: str, amounts: Mapping[str, float]) -> None:
    whole = getattr(message, field)
    for resource, amount in amounts.items():
        whole[resource] = math.ceil(amount)
        if amount % 1:
            getattr(message, f"exact_{field}")[resource] = amount


def amounts_of(message: Any, field: str) -> dict[str, float]:
    return {**getattr(message, field), **getattr(message, f"exact_{field}")}


def store_amount(message: Any, field: str, amount: float) -> None:
    setattr(message, field, math.ceil(amount))
    if amount % 1:
        setattr(message, f"exact_{field}", amount)


def amount_of(message: Any, field: str) -> float:
    amount: float = getattr(message, f"exact_{field}") or getattr(message, field)
    return amount
