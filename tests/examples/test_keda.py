"""What can be checked of the KEDA example without a cluster."""

import re

from ruamel.yaml import YAML

from slotwise.backend import metrics
from slotwise.cli.main import load_command
from tests.support.shell import REPOSITORY


def test_it_scales_on_a_real_metric_by_the_size_of_a_bot_that_leaves():
    spec = YAML(typ="safe").load((REPOSITORY / "examples/keda/bots.yaml").read_text())["spec"]
    (container,) = spec["jobTargetRef"]["template"]["spec"]["containers"]
    _, name, *words = container["args"]
    options = load_command(name).make_context(name, words).params
    trigger = spec["triggers"][0]["metadata"]

    assert options["exit_when_idle"] and options["slots"] == int(trigger["threshold"])
    assert re.search(r"slotwise_\w+", trigger["query"])[0] == metrics.UNMET.describe()[0].name
