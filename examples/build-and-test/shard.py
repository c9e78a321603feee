"""Runs every Nth test, from this element's index on, and lists those that passed."""

import os
import sys
import unittest
from pathlib import Path

index, shards = int(os.environ["SLOTWISE_ARRAY_INDEX"]), int(sys.argv[1])
modules = unittest.defaultTestLoader.discover("tests")
tests = [test for module in modules for case in module for test in case][index::shards]
if not unittest.TextTestRunner().run(unittest.TestSuite(tests)).wasSuccessful():
    raise SystemExit(1)
Path("passed.txt").write_text("".join(f"{test.id()}\n" for test in tests))
