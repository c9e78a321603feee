"""Finding the plugins that a farm file names."""

from importlib.metadata import entry_points

from slotwise.common.errors import FieldError, InputError, did_you_mean, quoted
from slotwise.farmfile.model import DEFAULT, Farm
from slotwise.scheduler.plugins.api import Plugin
from slotwise.scheduler.plugins.orders import Adaptive, Fair, Priority
from slotwise.scheduler.plugins.placement import Placement, SpanPlans, Topology
from slotwise.scheduler.plugins.plugin_set import Blame, PluginError, PluginSet
from slotwise.scheduler.plugins.victims import MultiNodeGang, NodeLocalGreedy

ENTRY_POINT_GROUP = "slotwise.plugins"

_ESSENTIAL: dict[str, type[Plugin]] = {
    "priority": Priority,
    "fair": Fair,
    "adaptive": Adaptive,
    "topology": Topology,
    "placement": Placement,
    "span": SpanPlans,
}
"""These carry out other settings and parts of requests, so no list turns them off."""
_GENERATORS: dict[str, type[Plugin]] = {
    "node_local_greedy": NodeLocalGreedy,
    "multi_node_gang": MultiNodeGang,
}
_BUILT_IN = _ESSENTIAL | _GENERATORS


def load_plugins(farm: Farm) -> PluginSet:
    """The listed plugins in their order, with `priority` before and other built-in ones after,
    unless the list places them. Listing any victim generator turns off those not listed."""
    listed = farm.scheduler.plugins or ()
    try:
        kinds = {name: _BUILT_IN.get(name) or _installed(name, listed) for name in listed}
        if "priority" not in kinds:
            kinds = {"priority": Priority, **kinds}
        kinds |= _ESSENTIAL
        if all(kind.victim_scenarios is Plugin.victim_scenarios for kind in kinds.values()):
            kinds |= _GENERATORS
        plugins = {}
        for name, kind in kinds.items():
            with Blame(name):
                plugins[name] = kind(farm)
        plugin_set = PluginSet(plugins, _BUILT_IN)
        for queue in farm.queues.values():
            plugin_set.order_hooks(queue)
    except PluginError as error:
        raise InputError(str(error)) from error
    _check_budgets(farm, plugin_set)
    return plugin_set


def check_plugins(farm: Farm, *prefix: str) -> None:
    """Raises `FieldError` for an unknown plugin or budget, with its path after `prefix`."""
    try:
        load_plugins(farm)
    except InputError as error:
        path = error.path if isinstance(error, FieldError) else ("scheduler", "plugins")
        raise FieldError(str(error), *prefix, *path) from None


def _installed(name: str, listed: tuple[str, ...]) -> type[Plugin]:
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if name not in installed.names:
        hint = did_you_mean(name, installed.names | set(_BUILT_IN))
        cause = f"no plugin {quoted(name)} is installed{hint}"
        raise FieldError(cause, "scheduler", "plugins", listed.index(name))
    with Blame(name):
        kind: type[Plugin] = installed[name].load()
        if not issubclass(kind, Plugin):
            raise TypeError("its entry point is not a subclass of Plugin")
    return kind


def _check_budgets(farm: Farm, plugin_set: PluginSet) -> None:
    known = {DEFAULT, *_GENERATORS, *(name for name, _ in plugin_set.victim_generators)}
    for name in farm.scheduler.budgets:
        if name not in known:
            cause = (
                f"{quoted(name)} is not a victim scenario generator; "
                f"use one of {', '.join(sorted(known))}"
            )
            raise FieldError(cause, "scheduler", "budgets", name)
