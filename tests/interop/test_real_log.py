"""The queue orders, against the published figures for a real workload log."""

from pathlib import Path

import pytest

from slotwise.farmfile.load import load_farm
from slotwise.sim.engine import simulate
from slotwise.sim.swf import load_swf

KTH = Path(__file__).parents[3] / "shared/data/KTH-SP2.swf.gz"
ADAPTIVE = "queues: {default: {order: adaptive}}"


@pytest.mark.timeout(900)
@pytest.mark.skipif(not KTH.exists(), reason="needs the outside data")
def test_on_a_real_log_fifo_is_easy_backfilling_and_adaptive_halves_its_slowdown():
    easy = simulate(load_swf(KTH)).figures()
    adaptive = simulate(load_swf(KTH, load_farm(ADAPTIVE))).figures()
    assert easy.started == adaptive.started == 28_481
    assert easy.mean_bounded_slowdown == pytest.approx(92.58, rel=0.01)
    assert adaptive.mean_bounded_slowdown <= 46
    assert adaptive.max_wait <= 1.25 * easy.max_wait
