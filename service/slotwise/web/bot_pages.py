"""The pages about bots, and taking them out of service and back."""

import time
from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime

from starlette.responses import Response

from slotwise.common.amounts import amounts_of
from slotwise.common.errors import quoted
from slotwise.common.ids import format_task_id
from slotwise.common.times import to_duration
from slotwise.common.units import format_duration, parse_duration
from slotwise.server.errors import invalid, not_found
from slotwise.v1 import pools_pb2
from slotwise.v1.pools_pb2 import Bot
from slotwise.v1.task_pb2 import Attempt
from slotwise.web.store import RECENT_ATTEMPTS, read_recent_attempts
from slotwise.web.visit import Visit, done, read_form, render
from slotwise.web.wording import counted

_PAGE_SIZE = 100
_MAX_TASKS_SHOWN = 1000
_MAX_FAILURES_SHOWN = 20
_FAILURES_SECONDS = 30
_DEMAND_SECONDS = 10
_FAILURES = (Attempt.FAILED, Attempt.TIMED_OUT, Attempt.BOT_DIED, Attempt.SETUP_FAILED)


async def bots(visit: Visit) -> Response:
    request = pools_pb2.ListBotsRequest(
        pool=visit.pool,
        online_only=bool(visit.text("online")),
        page_size=_PAGE_SIZE,
        page_token=visit.text("page"),
    )
    reply = await visit.call(visit.pools.list_bots, request)
    return visit.page(
        "bots.html",
        reply=reply,
        set_aside=(await visit.pool_usage()).set_aside,
        demand_version=int(time.time() // _DEMAND_SECONDS),
    )


async def demand(visit: Visit) -> Response:
    request = pools_pb2.GetUnmetDemandRequest(pool=visit.pool)
    return render("demand.html", demand=await visit.call(visit.pools.get_unmet_demand, request))


async def bot(visit: Visit) -> Response:
    name = visit.text("name")
    request = pools_pb2.ListBotsRequest(pool=visit.pool, name=name)
    found = (await visit.call(visit.pools.list_bots, request)).bots if name else []
    if not found:
        raise not_found("name", f"the pool {visit.pool} has no bot {quoted(name)}")
    wanted = pools_pb2.ListWorkRequest(pool=visit.pool, bot=name, page_size=_MAX_TASKS_SHOWN)
    work = await visit.call(visit.pools.list_work, wanted)
    return visit.page(
        "bot.html",
        bot=found[0],
        work=work,
        tasks=await visit.visible_tasks(item.task_id for item in work.items),
        devices=_device_users(name, work.items),
        set_aside=[one for one in (await visit.pool_usage()).set_aside if one.bot == name],
        failures_version=int(time.time() // _FAILURES_SECONDS),
    )


def _device_users(
    name: str, items: Iterable[pools_pb2.WorkItem]
) -> dict[tuple[str, int], list[tuple[str, float]]]:
    """For each device in use, the ids of its tasks with how much of the resource each has here."""
    users = defaultdict(list)
    for item in items:
        for share in item.allocation.hosts:
            for resource, devices in share.devices.items() if share.host == name else ():
                for number in devices.numbers:
                    amount = amounts_of(share, "resources")[resource] / len(devices.numbers)
                    users[resource, number].append((item.task_id, amount))
    return users


async def failures(visit: Visit) -> Response:
    recent = await read_recent_attempts(
        visit.database, visit.pool, visit.text("name"), visit.caller.namespaces
    )
    failed = [(format_task_id(key), one) for key, one in recent if one.state in _FAILURES]
    shown = failed[:_MAX_FAILURES_SHOWN]
    return render(
        "failures.html",
        failures=shown,
        tasks=await visit.visible_tasks(task_id for task_id, _ in shown),
        failed=len(failed),
        attempts=len(recent),
        is_cut=len(recent) == RECENT_ATTEMPTS,
    )


async def drain(visit: Visit) -> Response:
    request = pools_pb2.DrainBotRequest(pool=visit.pool, bot=visit.text("bot"))
    if deadline := (await read_form(visit.request)).get("deadline"):
        request.deadline.CopyFrom(to_duration(parse_duration(deadline)))
    drained = await visit.call(visit.pools.drain_bot, request)
    message = f"{drained.name} takes no new work."
    if drained.running:
        within = format_duration(request.deadline.ToMilliseconds() / 1000)
        fate = f"will be evicted in {within}" if deadline else "may finish"
        message += f" Its {counted(drained.running, 'running task')} {fate}."
    return done(message)


async def undrain(visit: Visit) -> Response:
    visit.require(visit.pools.undrain_bot)
    name = visit.text("bot")
    listing = pools_pb2.ListBotsRequest(pool=visit.pool, name=name, page_size=1)
    before = (await visit.call(visit.pools.list_bots, listing)).bots
    request = pools_pb2.UndrainBotRequest(pool=visit.pool, bot=name)
    message = _after_undrain(await visit.call(visit.pools.undrain_bot, request))
    if windows := sum(len(bot.windows) for bot in before):
        message += f" Dropped its {counted(windows, 'maintenance window')}."
    return done(message)


async def remove(visit: Visit) -> Response:
    request = pools_pb2.RemoveBotsRequest(pool=visit.pool, bots=[visit.text("bot")])
    removed = (await visit.call(visit.pools.remove_bots, request)).removed
    message = f"Removed {', '.join(removed)}." if removed else "It is not offline."
    return done(message, location=visit.link("/bots"))


async def plan_maintenance(visit: Visit) -> Response:
    visit.require(visit.pools.batch_drain_bots)
    form, name = await read_form(visit.request), visit.text("bot")
    window = pools_pb2.MaintenanceWindow(reason=form.get("reason", ""))
    try:
        start = datetime.fromisoformat(form.get("start", "")).replace(tzinfo=visit.zone)
        window.start_time.FromDatetime(start)
    except (ValueError, OverflowError):
        raise invalid("start", "give the date and time at which the maintenance starts") from None
    if length := form.get("length"):
        window.duration.CopyFrom(to_duration(parse_duration(length)))
    request = pools_pb2.BatchDrainBotsRequest(pool=visit.pool, bots=[name], window=window)
    reply = await visit.call(visit.pools.batch_drain_bots, request)
    message = f"From now on, {name} starts only the tasks that will end before its maintenance."
    if reply.overrunning:
        message += f" {counted(reply.overrunning, 'running task')} may not have ended by then."
    return done(message)


def _after_undrain(bot: Bot) -> str:
    if bot.state in (Bot.IDLE, Bot.BUSY):
        return f"{bot.name} takes work again."
    causes = {Bot.OFFLINE: "it is offline", Bot.UNHEALTHY: "it is unhealthy"}
    cause = causes.get(bot.state, "it has stopped taking work by itself")
    detail = f" ({bot.message})" if bot.message else ""
    return f"{bot.name} is no longer drained, but it takes no work: {cause}{detail}."
