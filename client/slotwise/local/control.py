"""Starting and stopping the local farm."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial

from slotwise.common.errors import InputError
from slotwise.common.home import Home, LocalFarm, locked, read_json, write_json
from slotwise.local import supervisor
from slotwise.local.config import Config
from slotwise.local.postgres import EmbeddedPostgres, is_embedded_url
from slotwise.local.processes import Plan, Program, is_running, read_plan, read_started, write_plan

_POLL_SECONDS = 0.1
_READY_TIMEOUT_SECONDS = 180
# Recovery after a crash can take a while.
_DATABASE_TIMEOUT_SECONDS = 900


def start_farm(*, bot: bool | None = None, slots: int | None = None) -> LocalFarm:
    """Returns once the farm is ready. A running farm keeps the options that are None."""
    home = Home.find()
    home.create()
    with locked(home.control_lock):
        config = Config.load(home)
        was_running = is_running(home)
        if not was_running:
            _reset(home, config)
        elif _outside_url() not in (None, config.outside_database_url):
            raise InputError("the local farm is running on another database; `slotwise down` first")
        new_bot = bot is not None or slots is not None
        if new_bot:
            config.bot, config.slots = bot is not False, slots or config.slots
        config.save(home)
        try:
            if fields := read_json(home.farm):
                return _resume(home, config, LocalFarm(**fields), new_bot)
            return _bring_up(home, config)
        except Exception:
            if not was_running:
                _stop(home)
            raise


def stop_farm() -> bool:
    """Stops the farm. Returns False if it was not running."""
    home = Home.find()
    if not home.control_lock.exists():
        return False
    home.create()
    with locked(home.control_lock):
        was_running = is_running(home)
        _stop(home)
        return was_running


def restart_farm(*, public_host: str | None) -> LocalFarm:
    """Starts it again with the options that it has, open to the network under that name or not."""
    home = Home.find()
    was_running = stop_farm()
    with locked(home.control_lock):
        config = Config.load(home)
        config.public_host = public_host
        config.save(home)
    return start_farm(bot=config.bot, slots=config.slots) if was_running else start_farm()


def _outside_url() -> str | None:
    url = os.environ.get("SLOTWISE_DATABASE_URL", "").strip()
    return url if url and not is_embedded_url(url) else None


def _reset(home: Home, config: Config) -> None:
    """Forgets the last run, which a crash of the machine may have cut short."""
    for path in (home.farm, home.plan, home.processes):
        path.unlink(missing_ok=True)
    config.bot, config.slots = True, None
    config.choose_ports()
    if url := _outside_url():
        from slotwise.local.database import check_connection

        check_connection(url)
        config.outside_database_url = url
    elif EmbeddedPostgres(home.postgres).exists():
        config.outside_database_url = None


def _bring_up(home: Home, config: Config) -> LocalFarm:
    url = config.outside_database_url
    plan: Plan = {}
    if not url:
        postgres = EmbeddedPostgres(home.postgres)
        plan["postgres"] = Program(postgres.prepare())
        url = postgres.url
        _apply(home, read_plan(home) | plan)
    config.tokens = _prepare_database(home, url, config.tokens)
    config.save(home)
    farm = config.farm(home, url)
    _apply(home, plan | config.server_programs(home, farm) | config.bot_programs(home, farm))
    _wait_until_ready(home, config, farm)
    write_json(home.farm, asdict(farm))
    return farm


def _resume(home: Home, config: Config, farm: LocalFarm, new_bot: bool) -> LocalFarm:
    plan = read_plan(home)
    if new_bot:
        plan.pop("bot", None)
        plan |= config.bot_programs(home, farm)
    _apply(home, plan)
    _wait_until_ready(home, config, farm)
    return farm


def _prepare_database(home: Home, url: str, tokens: dict[str, str]) -> dict[str, str]:
    # These are slow to import, which overlaps with the server's start.
    from slotwise.db.migrate import migrate
    from slotwise.local.database import check_connection, local_tokens, on_database

    def awaited() -> str | None:
        try:
            check_connection(url)
        except InputError:
            return "postgres"
        return None

    if is_embedded_url(url):
        _wait(home, awaited, _DATABASE_TIMEOUT_SECONDS)
    migrate(url)
    return on_database(url, partial(local_tokens, secrets=tokens))


def _wait_until_ready(home: Home, config: Config, farm: LocalFarm) -> None:
    from slotwise.client.blocking import Client
    from slotwise.client.errors import SlotwiseError
    from slotwise.db.connections import is_connected
    from slotwise.local.readiness import awaited_role

    plan = read_plan(home)

    def awaited() -> str | None:
        running = {role: one.digest for role, one in read_started(home).items() if one.process()}
        for role in plan | running:
            if role not in plan or plan[role].digest != running.get(role):
                return role
        # A new channel each time, since an old one would be waiting out its back-off.
        with Client(farm.server, farm.token, tls_ca=farm.tls_ca, retry_seconds=0) as client:
            if unready := awaited_role(client, {config.bot_name} if config.bot else set()):
                return unready
        return None if is_connected(farm.database_url, config.worker_name) else "worker"

    try:
        _wait(home, awaited, _READY_TIMEOUT_SECONDS)
    except SlotwiseError as error:
        raise InputError(
            f"{error}\n`slotwise down`, then `up`, renews the farm's tokens."
        ) from None


def _wait(home: Home, awaited: Callable[[], str | None], seconds: float) -> None:
    """Waits until `awaited` names no role, and gives up on one that keeps dying."""
    deadline = time.monotonic() + seconds
    exits_before = {role: one.quick_exits for role, one in read_started(home).items()}
    while role := awaited():
        for failing, started in read_started(home).items():
            # PostgreSQL cannot start until the last sessions of a killed server have ended.
            allowed = 8 if failing == "postgres" else 1
            if started.quick_exits - exits_before.get(failing, 0) > allowed:
                raise _failure(home, failing, "keeps exiting")
        if not home.is_supervised():
            raise _failure(home, "supervisor", "stopped")
        if time.monotonic() > deadline:
            raise _failure(home, role, f"is not ready after {seconds} s")
        time.sleep(_POLL_SECONDS)


def _failure(home: Home, role: str, problem: str) -> InputError:
    log = home.log(role)
    lines = log.read_text(errors="replace").splitlines() if log.exists() else []
    errors = [line for line in lines[-10:] if line.startswith("error: ") or " FATAL: " in line]
    cause = (errors or lines or ["it logged nothing"])[-1].removeprefix("error: ")
    return InputError(f"the local farm's {role} {problem}: {cause[:300]}\nSee {log}")


def _apply(home: Home, plan: Plan) -> None:
    write_plan(home, plan)
    if home.is_supervised():
        signal_supervisor(home, signal.SIGHUP)
        return
    with locked(home.supervisor_lock) as lock, home.log("supervisor").open("ab") as log:
        os.ftruncate(lock, 0)
        subprocess.run(
            [sys.executable, "-Pm", supervisor.__name__, home.path, str(lock)],
            cwd=home.path,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock],
            start_new_session=True,
        )


def signal_supervisor(home: Home, number: int) -> None:
    if pid := home.supervisor_pid():
        with suppress(ProcessLookupError):
            os.kill(pid, number)
            os.kill(pid, signal.SIGCONT)


def _stop(home: Home) -> None:
    while home.is_supervised():
        signal_supervisor(home, signal.SIGTERM)
        time.sleep(_POLL_SECONDS)
    # This finds something left only if the supervisor was killed.
    supervisor.Supervisor(home).stop_all()
    EmbeddedPostgres(home.postgres).tidy()
