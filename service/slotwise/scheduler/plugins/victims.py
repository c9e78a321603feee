"""The built-in plugins that propose whom to evict."""

from collections.abc import Iterator, Sequence

from slotwise.common.units import GPU, PARTS_PER_GPU
from slotwise.scheduler.plugins.api import Action, Plugin, Shortage
from slotwise.scheduler.plugins.placement import Topology
from slotwise.scheduler.pool.gpus import gpus_held
from slotwise.scheduler.pool.running import Run


class NodeLocalGreedy(Plugin):
    """The jobs of one host at a time, starting where the least would be lost."""

    def victim_scenarios(self, action: Action, shortage: Shortage) -> Iterator[Sequence[Run]]:
        ask = shortage.ask
        column = ask.hosts.table.column
        by_host = _cheapest_hosts_first(shortage)
        hosts = [host for host in by_host if ask.capacity[column[host]] >= ask.slots]
        yield from (by_host[host] for host in hosts)
        # A reclaim may take only what was borrowed, and the first victims may free too little.
        asked = {usage.resource for usages in ask.member.rusage for usage in usages}
        for resource in sorted(asked) if action == "reclaim" else ():
            for host in hosts:
                runs = by_host[host]
                if resource == GPU:
                    yield from _gpu_by_gpu(host, runs)
                if (by_size := _largest_first(host, runs, resource)) != runs:
                    yield by_size


def _largest_first(host: str, runs: list[Run], resource: str) -> list[Run]:
    def held(run: Run) -> float:
        shares = (share for share in run.held.hosts if share.host == host)
        return sum(dict(share.records).get(resource, 0) for share in shares)

    return sorted(runs, key=held, reverse=True)


def _gpu_by_gpu(host: str, runs: list[Run]) -> Iterator[list[Run]]:
    """The runs with those of each GPU together, starting at each GPU in turn, if any are shared."""
    on_gpu: dict[int, list[Run]] = {}
    any_shared = False
    for run in runs:
        for share in run.held.hosts:
            for number, part in gpus_held(share) if share.host == host else ():
                on_gpu.setdefault(number, []).append(run)
                any_shared |= part < PARTS_PER_GPU
    sets = list(on_gpu.values()) if any_shared else []
    for first in range(len(sets)):
        yield [run for together in sets[first:] + sets[:first] for run in together] + runs


class MultiNodeGang(Plugin):
    """Jobs from anywhere: for a gang, and for a job that lacks a licence, a limit or quota."""

    def victim_scenarios(self, action: Action, shortage: Shortage) -> Iterator[Sequence[Run]]:
        ask = shortage.ask
        by_host = _cheapest_hosts_first(shortage)
        if ask.slots > 1 and (ask.member.same or ask.member.cu):
            for subset in Topology(self.farm).host_subsets(ask, ask.capacity.nonzero()[0]):
                inside = {ask.hosts.names[at] for at in subset.tolist()}
                yield [run for host, runs in by_host.items() if host in inside for run in runs]
        host_by_host = [run for runs in by_host.values() for run in runs] + [*shortage.candidates]
        # Victims from here and there free no whole host, but they are the least urgent.
        scenarios = [host_by_host, shortage.candidates]
        yield from scenarios if ask.member.span else reversed(scenarios)


def _cheapest_hosts_first(shortage: Shortage) -> dict[str, list[Run]]:
    """Each host's candidates. Hosts are ordered by their most urgent victim, then by how many."""
    runs_on: dict[str, list[Run]] = {}
    freed: dict[str, int] = {}
    cost: dict[str, tuple[int, int]] = {}
    for run in shortage.candidates:
        for share in run.held.hosts:
            host = share.host
            if host in shortage.missing_slots:
                runs_on.setdefault(host, []).append(run)
                if freed.get(host, 0) < max(1, shortage.missing_slots[host]):
                    cost[host] = -run.job.priority, len(runs_on[host])
                freed[host] = freed.get(host, 0) + share.slots
    hosts = sorted(runs_on, key=lambda h: (freed[h] < shortage.missing_slots[h], cost[h]))
    return {host: runs_on[host] for host in hosts}
