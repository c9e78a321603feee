import shutil
import tempfile
from pathlib import Path

import pytest

from slotwise.bot.running import plans
from tests.bot.support import open_host


@pytest.fixture
async def host(tmp_path):
    async with open_host(tmp_path / "work") as opened:
        yield opened


@pytest.fixture
def impatient(monkeypatch):
    """What a command leaves running is ended sooner than usual."""
    monkeypatch.setattr(plans, "_STRAGGLER_SECONDS", 0.25)


@pytest.fixture
def open_folder():
    """Unlike `tmp_path`, other users can enter it."""
    folder = Path(tempfile.mkdtemp(prefix="slotwise-bot-"))
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder)
