"""How one user's jobs in one queue and namespace are charged, and which limits bind them."""

from dataclasses import dataclass

import numpy as np

from slotwise.common.errors import InputError
from slotwise.common.units import to_count
from slotwise.farmfile.fields import Percent
from slotwise.farmfile.model import Farm, Limit
from slotwise.scheduler.events import Shape
from slotwise.scheduler.model.decisions import Reason, Why
from slotwise.scheduler.pool.hosts import Amounts, HostTable
from slotwise.scheduler.pool.quota import CounterKey, build_tree

UNLIMITED = 2**62
_MAX_ACCOUNTS_CACHED = 65_536


@dataclass(frozen=True, slots=True)
class Cap:
    """A limit's cap on a sum over the pool, or over `hosts` if it names any."""

    limit: str
    resource: str
    amount: int
    key: CounterKey
    hosts: frozenset[str]


@dataclass(frozen=True, slots=True, eq=False)
class HostCap:
    """A limit's cap on each host. The ledger treats it as one more resource of the host."""

    limit: str
    resource: str
    config: Limit

    def total(self, table: HostTable) -> Amounts:
        return table.derived(self, lambda: self._caps(table))

    def _caps(self, table: HostTable) -> Amounts:
        cap = self.config.max[self.resource]
        totals = table.total(self.resource)
        caps = (
            totals * cap.hundredths // 10_000
            if isinstance(cap, Percent)
            else to_count(self.resource, cap)
        )
        covered = table.named(self.config.hosts) if self.config.hosts else table.everywhere
        return np.where(covered, caps, UNLIMITED)


class Account:
    """The queue, limits and counters that one user's jobs in one queue and namespace come under."""

    def __init__(self, shape: Shape, farm: Farm, accounts: "Accounts") -> None:
        self.user, self.namespace = shape.user, shape.namespace
        self.exclusive = shape.exclusive
        self.queue = farm.cluster_queue(shape.namespace, shape.queue) or ""
        self.node = accounts.tree.get(self.queue)
        self.refusal = _refusal(shape, farm)
        """Why no queue admits the account's jobs, if none does."""
        self.caps: dict[str, list[Cap]] = {}
        self.subset_caps: list[Cap] = []
        """Caps on a sum over some of the hosts."""
        self.host_caps = [cap for cap in accounts.host_caps if self._covers(cap.config)]
        for name, limit in farm.limits.items():
            if limit.per != "host" and self._covers(limit):
                self._bind(name, limit)
        self.quota = self.node.limited if self.node else frozenset[str]()
        self.capped = frozenset(self.caps) | self.quota
        """The resources with a limit or quota over the whole pool."""
        self.by_host = bool(self.host_caps or self.subset_caps)
        self.counters = _Counters(self)

    def _covers(self, limit: Limit) -> bool:
        path = self.node.path if self.node else ()
        return (
            (not limit.users or self.user in limit.users)
            and (not limit.namespaces or self.namespace in limit.namespaces)
            and (not limit.queues or any(node.name in limit.queues for node in path))
        )

    def _bind(self, name: str, limit: Limit) -> None:
        subjects = {"user": self.user, "queue": self.queue, "namespace": self.namespace}
        for resource, amount in sorted(limit.max.items()):
            assert not isinstance(amount, Percent), "only a limit per host has percentages"
            key = ("limit", name, subjects.get(limit.per, ""), resource)
            cap = Cap(name, resource, to_count(resource, amount), key, frozenset(limit.hosts))
            (self.subset_caps if limit.hosts else self.caps.setdefault(resource, [])).append(cap)


class Accounts:
    """A farm file's quota tree and caps on hosts, and the accounts that are made from them."""

    def __init__(self, farm: Farm) -> None:
        self._farm = farm
        self.tree = build_tree(farm)
        self.host_caps = [
            HostCap(name, resource, limit)
            for name, limit in farm.limits.items()
            if limit.per == "host"
            for resource in sorted(limit.max)
        ]
        self._cached: dict[tuple[str, str, str, bool], Account] = {}

    def of(self, shape: Shape) -> Account:
        key = (shape.user, shape.namespace, shape.queue, shape.exclusive)
        if key not in self._cached:
            if len(self._cached) >= _MAX_ACCOUNTS_CACHED:
                self._cached.clear()
            self._cached[key] = Account(shape, self._farm, self)
        return self._cached[key]


class _Counters(dict[str, tuple[CounterKey, ...]]):
    """By resource, the pool-wide counters that an account's use adds to."""

    def __init__(self, account: Account) -> None:
        self._path = account.node.path if account.node else ()
        self._caps = account.caps

    def __missing__(self, resource: str) -> tuple[CounterKey, ...]:
        keys = self[resource] = (
            *(node.key(resource) for node in self._path),
            *(node.own_key(resource) for node in self._path[-1:] if node.children),
            *(cap.key for cap in self._caps.get(resource, ())),
        )
        return keys


def _refusal(shape: Shape, farm: Farm) -> Why | None:
    try:
        queue = farm.require_queue(shape.namespace, shape.queue)
    except InputError as error:
        return Why(Reason.NAMESPACE, str(error))
    if farm.admits(queue, shape.namespace):
        return None
    selector = farm.queues[queue].namespaces
    message = f"queue {queue} admits namespaces with {selector}, and {shape.namespace} is not one"
    return Why(Reason.NAMESPACE, message)
