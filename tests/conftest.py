import gc
from pathlib import Path

pytest_plugins = ["tests.support.databases", "tests.support.farm", "tests.support.command_line"]

# These start first, so that no process is left to run one alone at the end.
_LONGEST = (
    "interop/test_pythons.py",
    "interop/test_fault_suite.py",
    "interop/test_installing.py",
    "interop/test_lsf_tools.py",
    "interop/test_real_log.py",
    "interop/test_joining.py",
    "interop/test_images.py",
    "interop/test_in_chromium.py",
    "local/test_down.py",
    "faults/",
    "recovery/",
    "local/",
    "deploy/test_docs.py",
    "bot/test_live.py",
    "bot/test_results.py",
    "api/test_load.py",
    "upgrades/",
    "stateful/",
    "operator/",
    "backend/test_bots.py",
)

# As in the roles: the collector would spend its time rescanning modules and batches.
gc.set_threshold(50_000, 20, 100)


def pytest_collection_modifyitems(items):
    starts = [f"{Path(__file__).parent}/{start}" for start in _LONGEST]

    def rank(item):
        fitting = (n for n, start in enumerate(starts) if str(item.path).startswith(start))
        return next(fitting, len(starts))

    items.sort(key=rank)
    gc.freeze()
