"""`slotwise bot` refuses what it cannot honour, before it joins."""

import subprocess
import sys

import pytest

from slotwise.bot.host import detect_worker
from slotwise.bot.running.startup import open_runner
from slotwise.bot.settings import BotSettings
from slotwise.cli.main import main
from slotwise.common.errors import InputError
from tests.bot.support import needs_root


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--name", "a/b"], "cannot name a bot"),
        (["--resource", "mem"], "write it like mem=64G"),
        (["--resource", "gpu=-1"], "not a whole number"),
        (["--resource", "slots=0"], "from 1 to"),
        (["--slots", "2", "--resource", "slots=3"], "given twice"),
        (["--accounts", "0-100"], "not a range of user ids"),
        (["--accounts", "9000-8000"], "not a range of user ids"),
        (["--hide", "/no/such/file"], "--hide: there is no"),
        (["-d", "os"], "not a dimension"),
        (["-d", "id=other"], "--name"),
    ],
)
def test_a_bad_option_is_named(arguments, message, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("SLOTWISE_HOME", str(tmp_path))
    monkeypatch.delenv("SLOTWISE_SERVER", raising=False)
    assert main(["bot", *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"user": "no-such-user"}, "has no user"),
        pytest.param({"trusted": ("ann",)}, "name it with --user", marks=needs_root),
        pytest.param({}, "tasks could not enter", marks=needs_root),
    ],
)
async def test_accounts_that_cannot_work_are_refused(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        async with open_runner(BotSettings("", "", "b", work_dir=tmp_path, **options), None):
            pass


def test_a_bot_offers_only_the_gpus_that_it_may_use(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3,-1,4")
    assert detect_worker(BotSettings("", "", "b")).capacities["gpu"] == 2
    with pytest.raises(InputError, match="more than the 2"):
        detect_worker(BotSettings("", "", "b", resources={"gpu": 3}))


def test_the_bot_loads_no_server_code():
    program = "import sys, slotwise.bot.main, slotwise.cli.commands.bot; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"sqlalchemy", "psycopg", "numpy", "slotwise.server", "slotwise.db"} & {*modules}
