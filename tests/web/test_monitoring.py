import json
import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from slotwise.client.errors import SlotwiseError
from slotwise.client.specs import TaskSpec
from tests.support.http import fetch
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "deploy/alerts.yaml"


def families(address):
    found = text_string_to_metric_families(fetch(address, "/metrics").text)
    return [family for family in found if family.name.startswith("slotwise_")]


def value(address, name, **labels):
    samples = (sample for family in families(address) for sample in family.samples)
    return sum(one.value for one in samples if one.name == name and one.labels == labels)


def metrics_named_in(path):
    return {name.removesuffix("_bucket") for name in re.findall(r"slotwise_\w+", path.read_text())}


def test_the_docs_list_exactly_the_metrics_served_and_the_alerts_use_only_those(site):
    served = {
        family.name + "_total" * (family.type == "counter")
        for address in site.metrics.values()
        for family in families(address)
        if not family.name.endswith("_created")
    }
    assert metrics_named_in(ROOT / "docs/monitoring.md") == served
    assert metrics_named_in(ALERTS) <= served


def test_the_api_reports_the_stored_state(site):
    client, address = site.client(), site.free_address()
    held = client.submit(TaskSpec(["true"], array="1-7", hold=True))
    site.sql(
        "WITH item AS (INSERT INTO push_queue (kind, urgency, pool, created_at, available_at) "
        "VALUES ('cancel', 0, 'p', now() - interval '1 h', now() + interval '1 h')) "
        "INSERT INTO dead_letter (kind, urgency, pool, error) VALUES ('cancel', 0, 'p', '')"
    )
    api = site.add_api(env={"SLOTWISE_METRICS_LISTEN": address})
    wait_until(lambda: value(address, "slotwise_state_read_timestamp_seconds"))
    try:
        assert value(address, "slotwise_tasks", state="WAITING") == 7
        assert value(address, "slotwise_push_queue_items") >= 1
        assert value(address, "slotwise_push_queue_age_seconds") >= 3600
        assert value(address, "slotwise_dead_letters") == 1
        assert value(address, "slotwise_pool_has_leader", pool="default") == 1
    finally:
        site.sql("DELETE FROM dead_letter; DELETE FROM push_queue WHERE pool = 'p'")
        client.cancel(held)
    assert api.stop() == 0


def test_refusals_are_counted_by_code(site):
    def not_found():
        return value(site.metrics["api"], "slotwise_rpc_refusals_total", code="NOT_FOUND")

    before = not_found()
    with pytest.raises(SlotwiseError):
        site.client().get("99999999")
    assert not_found() == before + 1


def test_every_log_line_is_json_with_the_documented_fields(site):
    for role in site.roles:
        lines = [json.loads(line) for line in role.output().splitlines()]
        assert lines
        for line in lines:
            assert line["role"] == role.kind and {"event", "level", "timestamp"} <= line.keys()
