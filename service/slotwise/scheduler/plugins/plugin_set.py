"""How the answers of several plugins combine. An error in a hook names its plugin."""

import contextlib
import copy
import functools
import itertools
import math
import operator
import re
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from slotwise.farmfile.model import Queue
from slotwise.request.model import Member
from slotwise.scheduler.events import Allocation, Job, Shape
from slotwise.scheduler.plugins.api import Ask, Hosts, Plugin, Rank, read_only
from slotwise.scheduler.pool.hosts import Amounts, Columns, Mask, Scores
from slotwise.scheduler.pool.memory import History
from slotwise.scheduler.pool.running import Run

MAX_PLANS = 1000
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

Hooks = list[tuple[str, Plugin]]


class PluginError(Exception):
    def __init__(self, plugin: str, cause: BaseException) -> None:
        super().__init__(f"plugin {plugin}: {type(cause).__name__}: {cause}")
        self.plugin = plugin


class Blame:
    """Turns whatever the block raises into a `PluginError` that names the plugin."""

    __slots__ = ("_name",)

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception | SystemExit) and not isinstance(error, PluginError):
            raise PluginError(self._name, error) from error


class PluginSet:
    """The plugins in force, with a method for each hook that combines their answers."""

    def __init__(self, plugins: Mapping[str, Plugin], built_in: Collection[str] = ()) -> None:
        def having(hook: str) -> Hooks:
            base = getattr(Plugin, hook)
            return [(n, p) for n, p in plugins.items() if getattr(type(p), hook) is not base]

        def foreign(*hooks: Hooks) -> bool:
            return any(name not in built_in for each in hooks for name, _ in each)

        self._built_in = built_in
        self.topology = next(
            (p.farm.scheduler.topology for n, p in plugins.items() if n == "topology"), ()
        )
        """The farm's levels of hosts, widest first."""
        self.spreads = any(
            p.farm.scheduler.placement == "spread" for n, p in plugins.items() if n == "placement"
        )
        self._orders, self._victim_orders = having("task_order"), having("victim_order")
        self.prechecks, self._subsets = having("precheck"), having("host_subsets")
        self._filters, self._scores = having("host_filter"), having("host_score")
        self._plans, self._binds = having("plans"), having("bind_annotations")
        self.victim_generators = having("victim_scenarios")
        # The core takes short cuts that it can prove only for its own plugins.
        self.splits_its_own_way = foreign(self._subsets, self._plans)
        self.vetoes = self.splits_its_own_way or foreign(self._filters)
        self.scores_its_own_way = foreign(self._scores)
        self.places_its_own_way = self.vetoes or foreign(self._scores, self._binds, self.prechecks)

    @functools.cached_property
    def plans_only(self) -> "PluginSet":
        """A copy without outside plugins' say on hosts, for asking what the hosts could hold."""
        plain = copy.copy(self)
        plain._subsets, plain._filters, plain._scores = (
            [(name, plugin) for name, plugin in hooks if name in self._built_in]
            for hooks in (self._subsets, self._filters, self._scores)
        )
        return plain

    def is_foreign(self, error: Exception) -> bool:
        """Whether somebody else's plugin raised it. A built-in plugin's error is our own."""
        return isinstance(error, PluginError) and error.plugin not in self._built_in

    def order_hooks(self, queue: Queue) -> Hooks:
        hooks = []
        for name, plugin in self._orders:
            with Blame(name):
                if plugin.orders(queue):
                    hooks.append((name, plugin))
        return hooks

    @staticmethod
    def task_rank(hooks: Hooks, job: Job, history: History, now_ms: int) -> list[Rank]:
        ranks = []
        for name, plugin in hooks:
            with Blame(name):
                ranks.append(_checked(plugin.task_order(job, history, now_ms)))
        return ranks

    def victim_rank(self, run: Run) -> list[Rank]:
        """The plugins' ranks for a victim. It is empty unless one has a `victim_order`."""
        ranks = []
        for name, plugin in self._victim_orders:
            with Blame(name):
                ranks.append(_checked(plugin.victim_order(run)))
        return ranks

    def precheck(self, shape: Shape, hosts: Hosts) -> str | None:
        for name, plugin in self.prechecks:
            with Blame(name):
                if failure := plugin.precheck(shape, hosts):
                    return f"plugin {name}: {failure}"
        return None

    def subsets(self, ask: Ask, subset: Columns, depth: int = 0) -> Iterator[Columns]:
        if depth == len(self._subsets):
            yield subset
            return
        name, plugin = self._subsets[depth]
        with Blame(name):
            for part in plugin.host_subsets(ask, read_only(subset)):
                inside = subset[np.isin(subset, part)] if self.splits_its_own_way else part
                yield from self.subsets(ask, inside, depth + 1)

    def filters(self, shape: Shape, member: Member, hosts: Hosts) -> list[tuple[str, Mask]]:
        masks = []
        for name, plugin in self._filters:
            with Blame(name):
                mask = np.asarray(plugin.host_filter(shape, member, hosts), dtype=bool)
                masks.append((name, np.broadcast_to(mask, len(hosts.names))))
        return masks

    def score(self, shape: Shape, member: Member, hosts: Hosts) -> Scores:
        if len(self._scores) == 1 and not self.places_its_own_way:
            return self._scores[0][1].host_score(shape, member, hosts)
        total = np.zeros(len(hosts.names))
        for name, plugin in self._scores:
            with Blame(name):
                total += plugin.host_score(shape, member, hosts)
                if not np.isfinite(total).all():
                    raise ValueError("a score is not finite")
        return total

    @contextlib.contextmanager
    def plans(self, ask: Ask, capacity: Amounts) -> Iterator[Iterator[list[int]]]:
        """The plans of the first generator that accepts, which is closed when the block ends."""
        for name, plugin in self._plans:
            with Blame(name):
                plans = plugin.plans(ask, read_only(capacity))
            if plans is not None:
                try:
                    yield _checked_plans(name, plans, ask.slots)
                finally:
                    close(name, plans)
                return
        yield iter(())

    def bind(self, shape: Shape, allocation: Allocation) -> Allocation:
        merged: dict[str, str] = {}
        for name, plugin in self._binds:
            with Blame(name):
                for key, value in (plugin.bind_annotations(shape, allocation) or {}).items():
                    if not _VARIABLE.fullmatch(key) or b"\0" in value.encode():
                        raise ValueError(f"{key!r} can't be set as an environment variable")
                    merged[key] = value
        return replace(allocation, annotations=tuple(merged.items())) if merged else allocation


def close(name: str, generator: object) -> None:
    if closer := getattr(generator, "close", None):
        with Blame(name):
            closer()


def _checked(rank: Rank) -> Rank:
    if any(map(math.isnan, rank)):
        raise ValueError("an order is not a number")
    return tuple(rank)


def _checked_plans(
    name: str, plans: Iterable[Sequence[int]], slots: int
) -> Generator[list[int], None, None]:
    with Blame(name):
        for plan in itertools.islice(plans, MAX_PLANS):
            buckets = list(map(operator.index, plan))
            if sum(buckets) != slots or min(buckets) < 0:
                raise ValueError(f"the plan {buckets} does not split {slots} slots")
            yield buckets
