import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slotwise.common.errors import InputError
from slotwise.farmfile.diff import diff_farms
from slotwise.farmfile.load import load_farm
from slotwise.farmfile.model import Farm
from slotwise.scheduler.plugins.load import check_plugins

TEXT = """\
resources:
  license: {shared: 2}
  mem: {per: host}
  fpga: {device: true}
limits:
  host_slots: {per: host, max: {slots: 75%}}
  interns: {per: user, users: ann, max: {tasks: 2, mem: 1G}}
namespaces:
  chip-a: {labels: {dep: eng}, queues: {normal: research}}
queues:
  company:
  research:
    parent: company
    namespaces: "dep in (eng, sales)"
    quota: {slots: 100, ngpus: 4}
    weight: 2
    strategy: Best_Effort
    reclaim: yes
    min_runtime: 5m
    max_time_limit: 1d
scheduler:
  topology: [cluster, rack]
  plugins:
    - node_local_greedy
    - placement
  budgets: {default: 50ms, multi_node_gang: 1s}
"""
FARM = load_farm(TEXT)


@pytest.mark.parametrize("text", ["", "# nothing\n", "{}", "queues:\n", "queues: {default: }"])
def test_an_empty_file_is_the_default_farm(text):
    assert load_farm(text) == Farm()
    assert Farm().cluster_queue("default", "default") == "default"


def test_values_are_read_with_their_units():
    research = FARM.queues["research"]
    assert research.quota == {"slots": 100, "gpu": 4}
    assert (research.strategy, research.reclaim, research.min_runtime) == ("best_effort", True, 300)
    assert research.implied_time_limit == 86400
    assert FARM.limits["host_slots"].max["slots"].of(10) == 7
    assert (FARM.limits["interns"].users, FARM.limits["interns"].max["mem"]) == (("ann",), 1024)
    assert [FARM.scheduler.budget(name) for name in ("multi_node_gang", "other")] == [1, 0.05]


def test_a_resources_scope_follows_its_kind_unless_the_file_says():
    names = ("swp", "gpu", "fpga", "license", "mem")
    assert list(map(FARM.scope_of, names)) == ["slot", "host", "host", "job", "host"]


def test_a_local_queue_maps_to_a_cluster_queue_that_selects_namespaces():
    assert FARM.cluster_queue("chip-a", "normal") == "research"
    assert FARM.cluster_queue("chip-a", "company") == "company"
    assert FARM.cluster_queue("default", "normal") is FARM.cluster_queue("nope", "default") is None
    assert FARM.admits("research", "chip-a")
    assert not FARM.admits("research", "default")
    with pytest.raises(InputError, match="no queue 'nromal'; did you mean 'normal'"):
        FARM.require_queue("chip-a", "nromal")


def test_backoff_doubles_up_to_its_cap():
    assert [Farm().scheduler.backoff(n) for n in (1, 2, 3, 10_000)] == [10, 20, 40, 600]


def test_a_farm_survives_json():
    assert Farm.model_validate_json(FARM.model_dump_json()) == FARM


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("queues:\n  company", "qeues:\n  company", 10, "did you mean 'queues'"),
        ("weight", "wieght", 16, "did you mean 'weight'"),
        ("shared: 2", "shared: -2", 2, "whole number"),
        ("shared: 2", "shared: .inf", 2, "whole number"),
        ("shared: 2", "shared: 99999999999999999999", 2, "over the limit"),
        ("shared: 2", "shared: 2, device: true", 2, "can't be shared"),
        ("mem: {per: host}", "mem: {per: core}", 3, "'slot', 'host' or 'job'"),
        ("mem: {per: host}", "slots: {shared: 1}", 3, "built in"),
        ("fpga", "2fast", 4, "not a resource name"),
        ("fpga", "mem", 4, "already given on line 3"),
        ("fpga: {device: true}", "gpu: {}\n  ngpus: {}", 5, "given twice"),
        ("75%", "175%", 6, "percentage"),
        ("per: host, max", "max", 6, "needs 'per: host'"),
        ("slots: 75%", "license: 1", 6, "can't be capped by host"),
        ("users: ann", "queues: [reserch]", 7, "did you mean 'research'"),
        ("normal: research", "normal: gone", 9, "no queue 'gone'"),
        ("parent: company", "parent: compny", 13, "no queue 'compny'"),
        ("  company:\n", "  company: {parent: research}\n", 13, "company -> research -> company"),
        ("in (eng, sales)", "in eng", 14, "malformed selector"),
        ("slots: 100", "slots: 1.5", 15, "whole number"),
        ("slots: 100", "slots: ", 15, "whole number"),
        ("weight: 2", "weight: 0", 16, "greater than"),
        ("weight: 2", "weight: nan", 16, "finite"),
        ("weight: 2", "min_priority: 200", 16, "default_priority"),
        ("weight: 2", "default_time_limit: 2d", 16, "longer than max_time_limit"),
        ("5m", "soon", 19, "not a duration"),
        ("[cluster, rack]", "[rack, rack]", 22, "listed twice"),
        ("- placement", "- placemnt", 25, "did you mean 'placement'"),
        ("multi_node_gang", "magic", 26, "'magic'"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(old, new, line, cause):
    with pytest.raises(InputError, match=f"^line {line}: .*{cause}"):
        load_farm(TEXT.replace(old, new), check_plugins)


def test_a_client_can_read_a_farm_whose_plugins_it_lacks():
    farm = load_farm("scheduler: {plugins: [site_policy]}")
    assert farm.scheduler.plugins == ("site_policy",)


def test_a_tree_of_absurd_depth_is_refused():
    chain = "".join(f"  q{n + 1}: {{parent: q{n}}}\n" for n in range(40))
    with pytest.raises(InputError, match="deeper than the limit of 32"):
        load_farm(f"queues:\n  q0:\n{chain}")


def test_the_difference_lists_what_is_added_removed_and_changed():
    edited = (
        TEXT.replace("shared: 2", "shared: 5")
        .replace("  fpga: {device: true}\n", "")
        .replace("5m", "1h0m1s")
        .replace("  company:\n", "  company:\n  new: {weight: 3, min_runtime: 90}\n")
    )
    assert diff_farms(FARM, load_farm(edited)) == [
        "~ resources.license.shared: 2 -> 5",
        "- resources.fpga: {device: true}",
        "~ queues.research.min_runtime: 5m -> 3601s",
        "+ queues.new: {weight: 3, min_runtime: 1m30s}",
    ]
    assert diff_farms(FARM, load_farm(TEXT.replace("5m", "300"))) == []


@settings(derandomize=True, max_examples=120, deadline=None)
@given(
    st.integers(0, len(TEXT)),
    st.integers(0, 12),
    st.binary(max_size=4) | st.text("[]{}:,-19e% ").map(str.encode),
)
def test_any_edit_gives_a_farm_or_a_refusal(position, length, inserted):
    content = TEXT.encode()
    try:
        farm = load_farm(content[:position] + inserted + content[position + length :])
    except InputError as error:
        assert str(error).startswith("line ")
    else:
        assert Farm.model_validate_json(farm.model_dump_json()) == farm
