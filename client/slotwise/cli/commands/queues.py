"""`slotwise queues`."""

from typing import Annotated

import typer

from slotwise.cli.operating import PoolOption, chosen_pool, format_amounts
from slotwise.common.amounts import amounts_of
from slotwise.common.ids import DEFAULT
from slotwise.common.queue_tree import in_tree_order
from slotwise.common.units import format_duration
from slotwise.terminal.connect import connect
from slotwise.terminal.output import JsonOption, print_json_list, print_table, say
from slotwise.v1.pools_pb2 import (
    GetPoolUsageRequest,
    PoolUsage,
    ResumeQueueRequest,
    StopQueueRequest,
)

app = typer.Typer()

QueueArgument = Annotated[str, typer.Argument(help="A cluster queue.")]

_HEADINGS = ("QUEUE", "STATE", "QUOTA", "IN USE", "BORROWED", "RUNNING", "PENDING", "OLDEST WAIT")


@app.callback(invoke_without_command=True)
def show(context: typer.Context, pool: PoolOption = DEFAULT, json: JsonOption = False) -> None:
    """Show the tree of queues. A queue's use and counts take in those of the queues below it."""
    if context.invoked_subcommand:
        return
    with connect() as client:
        tree = in_tree_order(client.pools.GetPoolUsage(GetPoolUsageRequest(pool=pool)).queues)
    if json:
        print_json_list(queue for _, queue in tree)
    else:
        print_table(_HEADINGS, (_row(depth, queue) for depth, queue in tree))


def _row(depth: int, queue: PoolUsage.Queue) -> tuple[object, ...]:
    return (
        "  " * depth + queue.name,
        "stopped" if queue.stopped else "open",
        format_amounts(amounts_of(queue, "quota")),
        format_amounts(
            {name: amount for name, amount in amounts_of(queue, "used").items() if amount}
        ),
        format_amounts(
            {name: amount for name, amount in amounts_of(queue, "borrowed").items() if amount}
        ),
        queue.running,
        queue.pending,
        format_duration(queue.oldest_wait.ToMilliseconds() / 1000) if queue.pending else "-",
    )


@app.command()
def stop(context: typer.Context, name: QueueArgument, pool: PoolOption = DEFAULT) -> None:
    """Start nothing more from a queue. It still takes tasks, and running ones run on."""
    with connect() as client:
        client.pools.StopQueue(StopQueueRequest(pool=chosen_pool(context, pool), queue=name))
    say(f"Stopped the queue {name}.")


@app.command()
def resume(context: typer.Context, name: QueueArgument, pool: PoolOption = DEFAULT) -> None:
    """Let a stopped queue start tasks again."""
    pool = chosen_pool(context, pool)
    with connect() as client:
        client.pools.ResumeQueue(ResumeQueueRequest(pool=pool, queue=name))
        queues = client.pools.GetPoolUsage(GetPoolUsageRequest(pool=pool)).queues
    say(f"Resumed the queue {name}.")
    if any(queue.stopped for queue in queues if queue.name == name):
        say("It starts nothing yet, as a queue above it is stopped.")
