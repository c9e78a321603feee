"""`visible_bot.py python -Pm slotwise.cli bot ...` runs a bot whose sockets its user can list.

The network picks a role's connections by its sockets, and a bot hides those from all but root.
"""

import runpy
import sys

from slotwise.bot import main

main.prctl = lambda *_: None
del sys.argv[1:4]
runpy.run_module("slotwise.cli", run_name="__main__", alter_sys=True)
