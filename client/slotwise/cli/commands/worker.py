from functools import partial

from slotwise.common.process import SERVER_STOP_SECONDS, collect_garbage_rarely, run_role


def worker() -> None:
    """Carry tasks from the database to the backends. Run as many as you like.

    It needs SLOTWISE_DATABASE_URL, SLOTWISE_SERVER, and a worker's token in SLOTWISE_TOKEN.
    """
    collect_garbage_rarely()
    from slotwise.dispatch.main import serve
    from slotwise.dispatch.settings import WorkerSettings

    run_role("worker", partial(serve, WorkerSettings.load()), stop_seconds=SERVER_STOP_SECONDS)
