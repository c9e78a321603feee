"""Who an instruction is for."""

from typing import NamedTuple

from slotwise.v1.stored_pb2 import Claims


class Member(NamedTuple):
    """One host's share of a running attempt."""

    bot: str
    key: int
    attempt: int
    rank: int
    attempt_token: str


def running_members(key: int, claims: Claims | None) -> list[Member]:
    """The members of a task's attempt that have not reported, in rank order."""
    if not (claims and claims.attempt.number):
        return []
    attempt, hosts = claims.attempt, claims.attempt.allocation.hosts
    return [
        Member(
            hosts[one.rank].host if hosts else attempt.bot,
            key,
            attempt.number,
            one.rank,
            one.attempt_token,
        )
        for one in sorted(claims.members, key=lambda one: one.rank)
        if not one.outcome
    ]
