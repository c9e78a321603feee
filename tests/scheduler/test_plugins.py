"""The seven hooks, how the answers of several plugins combine, and time budgets."""

import itertools
import math
import sys

import numpy as np
import pytest

from slotwise.common.errors import InputError
from slotwise.scheduler import cycle
from slotwise.scheduler.model.decisions import Cut
from slotwise.scheduler.plugins.api import Plugin
from tests.scheduler.driver import Driver

PREEMPT = "queues: {default: {preempt: true}}\n"
RECLAIM = """queues:
  top: {}
  default: {parent: top}
  owner: {parent: top, quota: {slots: 2}, reclaim: true}
"""


def plugin(**hooks):
    return type("Made", (Plugin,), {name: staticmethod(hook) for name, hook in hooks.items()})


def by_user(*ranks):
    return plugin(task_order=lambda job, *_: (ranks["abc".index(job.shape.user)],))


def crowded(farm_file, **options):
    """`old` and `young` fill the host, and `urgent` waits."""
    farm = Driver(farm_file, {"h": 2}, **options)
    farm.add("old", user="a")
    farm.add("young", user="b")
    farm.cycle()
    farm.at(1).add(
        "urgent", user="c", priority=1, queue="owner" if "owner" in farm_file else "default"
    )
    return farm


def test_the_first_order_that_tells_two_tasks_apart_decides(install):
    farm = Driver(install(first=by_user(1, 1, 0), second=by_user(1, 0, 9)), {"h": 4})
    for user in "abc":
        farm.add(user, user=user)
    farm.add("urgent", user="a", priority=1)
    assert farm.started() == ["urgent", "c", "b", "a"]


def test_an_order_listed_before_priority_outranks_it(install):
    install(first=by_user(1, 0))
    farm = Driver("scheduler: {plugins: [first, priority]}", {"h": 4})
    farm.add("a", user="a", priority=1)
    farm.add("b", user="b")
    assert farm.started() == ["b", "a"]


def test_victims_go_in_the_reverse_of_the_task_order(install):
    assert crowded(PREEMPT).evicted() == ["young"]
    assert crowded(PREEMPT + install(order=by_user(1, 0, 0))).evicted() == ["old"]


def test_a_plugin_may_give_its_own_order_for_victims(install):
    oldest = plugin(victim_order=lambda run: (run.job.sequence,))
    assert crowded(PREEMPT + install(oldest=oldest)).evicted() == ["old"]


def test_the_first_failed_precheck_is_the_answer_and_no_victims_are_sought(install):
    asked = []

    def precheck(name, failure):
        def hook(shape, hosts):
            if shape.user == "c":
                asked.append(name)
                return failure
            return None

        return plugin(precheck=hook)

    plugins = {"p": precheck("p", None), "q": precheck("q", "closed"), "r": precheck("r", "no")}
    farm = crowded(PREEMPT + install(**plugins))
    assert farm.evicted() == []
    assert asked == ["p", "q"]
    assert (farm.reason("urgent"), farm.message("urgent")) == ("PLUGIN", "plugin q: closed")


def test_each_subset_hook_splits_every_set_of_the_one_before_in_order(install):
    def by(label):
        def split(ask, subset):
            codes = ask.hosts.label(label).codes[subset]
            return [subset[codes == code] for code in np.unique(codes)]

        return plugin(host_subsets=split)

    tried = []

    def note(ask, subset):
        tried.append("".join(ask.hosts.names[at] for at in subset))
        return [subset] if tried[-1] == "ad" else []

    places = {"a": "11", "b": "00", "c": "10", "d": "11", "e": "01", "f": "00"}
    hosts = {h: {"labels": {"cluster": f"c{c}", "rack": f"r{r}"}} for h, (c, r) in places.items()}
    farm_file = install(cluster=by("cluster"), rack=by("rack"), note=plugin(host_subsets=note))
    assert Driver(farm_file, hosts).place() == {"a": 1}
    assert tried == ["bf", "e", "c", "ad"]


def test_all_filters_must_pass(install):
    plugins = {
        "not_a": plugin(host_filter=lambda *_: np.array([False, True, True])),
        "not_b": plugin(host_filter=lambda *_: np.array([True, False, True])),
    }
    farm = Driver(install(**plugins), dict.fromkeys("abc", 1))
    farm.add_many("job", 2)
    assert farm.starts() == {"job1": {"c": 1}}
    assert farm.reason("job2") == "PLUGIN" and "plugin not_a rules out 1" in farm.message("job2")


def test_scores_add(install):
    plugins = {
        "one": plugin(host_score=lambda *_: np.array([5.0, 4, 0])),
        "two": plugin(host_score=lambda *_: np.array([0.0, 4, 5])),
    }
    assert Driver(install(**plugins), dict.fromkeys("abc", 1)).place() == {"b": 1}


def test_the_first_plan_generator_that_accepts_is_the_only_one_used(install):
    plugins = {
        "declines": plugin(plans=lambda *_: None),
        "accepts": plugin(plans=lambda *_: [[2, 2]]),
        "later": plugin(plans=lambda *_: [[3, 1]]),
    }
    assert Driver(install(**plugins), {"a": 4, "b": 4}).place(slots=4) == {"a": 2, "b": 2}


@pytest.mark.parametrize(("queues", "action"), [(PREEMPT, "preempt"), (RECLAIM, "reclaim")])
def test_victim_generators_are_tried_in_order_with_the_action(install, queues, action):
    asked = []

    def generator(name, pick):
        def scenarios(action, shortage):
            asked.append((name, action))
            yield pick(shortage.candidates)

        return plugin(victim_scenarios=scenarios)

    plugins = {
        "useless": generator("useless", lambda runs: []),
        "everyone": generator("everyone", lambda runs: runs[::-1]),
        "later": generator("later", list),
    }
    (evict,) = crowded(queues + install(**plugins)).cycle().evictions
    assert (evict.victim.id, evict.action) == ("old", action)
    assert asked == [("useless", action), ("everyone", action)]


def test_annotations_are_merged_and_a_later_key_wins(install):
    plugins = {
        "one": plugin(bind_annotations=lambda *_: {"A": "1", "B": "1"}),
        "silent": plugin(bind_annotations=lambda *_: None),
        "two": plugin(bind_annotations=lambda *_: {"B": "2"}),
    }
    for farm_file, merged in [(install(**plugins), {"A": "1", "B": "2"}), ("", {})]:
        farm = Driver(farm_file, {"h": 1})
        farm.add("job")
        assert dict(farm.cycle().starts[0].allocation.annotations) == merged


def raises():
    raise KeyError("oops")


HARMLESS = {"task_order": (0,), "host_subsets": [np.arange(1)], "host_filter": 1, "host_score": 0}


@pytest.mark.parametrize(
    ("hook", "fault"),
    [
        *((hook, raises) for hook in (*HARMLESS, "precheck", "plans", "bind_annotations")),
        ("precheck", sys.exit),
        ("task_order", lambda: (math.nan,)),
        ("task_order", lambda: ("text",)),
        ("host_filter", lambda: [True] * 3),
        ("host_score", lambda: np.array([math.inf])),
        ("plans", lambda: [[7]]),
        ("plans", lambda: [[2, -1]]),
        ("bind_annotations", lambda: {"A=B": ""}),
        ("bind_annotations", lambda: {"A": "\0"}),
        ("bind_annotations", lambda: {"A": 1}),
    ],
)
def test_a_hook_that_raises_or_answers_nonsense_fails_only_that_tasks_try(install, hook, fault):
    def answer(first, *_):
        return fault() if getattr(first, "shape", first).user == "bad" else HARMLESS.get(hook)

    farm = Driver(install(faulty=plugin(**{hook: answer})), {"h": 2})
    farm.add("bad", user="bad")
    farm.add("good")
    assert farm.started() == ["good"]
    assert farm.reason("bad") == "PLUGIN" and farm.message("bad").startswith("plugin faulty: ")
    assert farm.explain("bad").reason == "PLUGIN"
    farm.end("good")
    assert farm.in_use() == set()


@pytest.mark.parametrize("hook", ["victim_order", "victim_scenarios"])
def test_a_victim_hook_that_raises_evicts_nobody(install, hook):
    farm = crowded(PREEMPT + install(faulty=plugin(**{hook: lambda *_: raises()})))
    before = farm.in_use()
    assert farm.evicted() == []
    assert farm.message("urgent") == "plugin faulty: KeyError: 'oops'"
    assert farm.in_use() == before


def test_a_plugin_cannot_write_to_the_arrays_that_it_is_shown(install):
    vandal = plugin(precheck=lambda shape, hosts: hosts.free("slots").fill(99))
    farm = Driver(install(vandal=vandal), {"h": 2})
    farm.add("job")
    assert farm.started() == [] and "read-only" in farm.message("job")


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("plugins: [prioritty]", "no plugin 'prioritty' is installed.*priority"),
        ("plugins: [broken]", "plugin broken: ZeroDivisionError"),
        ("plugins: [stranger]", "not a subclass of Plugin"),
        ("budgets: {nonesuch: 1s}", "'nonesuch' is not a victim scenario generator"),
        ("budgets: {span: 1s}", "'span' is not a victim scenario generator"),
        ("budgets: {mine: 1s}", "'mine' is not a victim scenario generator"),
    ],
)
def test_a_file_with_a_bad_plugin_or_budget_is_refused_and_changes_nothing(install, setting, cause):
    mine = plugin(victim_scenarios=lambda *_: [])
    install(broken=plugin(__init__=lambda farm: 1 / 0), stranger=dict, mine=mine)
    farm = Driver(hosts={"h": 1})
    with pytest.raises(InputError, match=cause):
        farm.configure(f"limits: {{none: {{max: {{slots: 0}}}}}}\nscheduler: {{{setting}}}")
    assert farm.place() == {"h": 1}


def test_a_budget_may_name_a_built_in_generator_that_is_off(install):
    install(mine=plugin(victim_scenarios=lambda *_: []))
    budgets = "{default: 1s, mine: 2s, node_local_greedy: 3s, multi_node_gang: 4s}"
    farm = crowded(f"{PREEMPT}scheduler: {{plugins: [mine], budgets: {budgets}}}")
    assert farm.evicted() == []


def slow(install, then=""):
    """Finds victims at its 20th step, and has five seconds."""

    def scenarios(action, shortage):
        yield from [[]] * 19
        yield shortage.candidates[::-1]

    install(slow=plugin(victim_scenarios=scenarios))
    return f"{PREEMPT}scheduler: {{plugins: [slow, {then}], budgets: {{slow: 5s}}}}"


def test_a_budget_passes_the_search_on_and_a_replay_stops_at_the_same_step(install):
    farm_file = slow(install, then="node_local_greedy")
    live = crowded(farm_file, stopwatch=itertools.count().__next__).cycle()
    assert live.cuts == [Cut("urgent", "preempt", "slow", 5)]
    assert [evict.victim.id for evict in live.evictions] == ["young"]
    assert crowded(farm_file).cycle(cuts=live.cuts) == live
    assert crowded(farm_file).evicted() == ["old"]


def test_a_search_that_was_cut_short_is_taken_up_again_after_a_pause(install):
    ticks = [1]
    clock = itertools.accumulate(ticks[0] for _ in itertools.count())
    farm = crowded(slow(install), stopwatch=clock.__next__)
    assert farm.cycle().cuts
    ticks[0] = 0
    assert farm.evicted() == []
    assert farm.at(farm.core.next_wake_ms() / 1000).evicted() == ["old"]


def test_no_tracer_is_made_while_tracing_is_off(monkeypatch):
    monkeypatch.setattr(cycle, "Tracer", None)
    result = crowded(PREEMPT).cycle()
    assert result.evictions and result.traces == []
