"""What an owner can do to a task. Each action words its answer from the task that came back."""

from starlette.responses import Response

from slotwise.server.errors import failed_precondition
from slotwise.v1 import tasks_pb2
from slotwise.v1.task_pb2 import Task
from slotwise.web.visit import Visit, done, read_form
from slotwise.web.wording import state, task_path, words


def _report(task: Task, news: str) -> Response:
    return done(" ".join(task.notes) or f"Task {task.id} {news}.")


def _is_now(task: Task) -> str:
    return f"is now {words(state(task)).lower()}"


async def cancel(visit: Visit) -> Response:
    task = await visit.call(visit.tasks.cancel_task, tasks_pb2.CancelTaskRequest(id=visit.task_id))
    return _report(task, _is_now(task) if task.state >= Task.SUCCEEDED else "is being stopped")


async def hold(visit: Visit) -> Response:
    task = await visit.call(visit.tasks.hold_task, tasks_pb2.HoldTaskRequest(id=visit.task_id))
    return _report(task, "is held" if task.hold else _is_now(task))


async def release(visit: Visit) -> Response:
    request = tasks_pb2.ReleaseTaskRequest(id=visit.task_id)
    task = await visit.call(visit.tasks.release_task, request)
    return _report(task, f"is released, and {_is_now(task)}")


async def suspend(visit: Visit) -> Response:
    request = tasks_pb2.SuspendTaskRequest(id=visit.task_id)
    task = await visit.call(visit.tasks.suspend_task, request)
    return _report(task, _is_now(task))


async def resume(visit: Visit) -> Response:
    task = await visit.call(visit.tasks.resume_task, tasks_pb2.ResumeTaskRequest(id=visit.task_id))
    return _report(task, _is_now(task))


async def requeue(visit: Visit) -> Response:
    visit.require(visit.tasks.requeue_task)
    seen = visit.number("attempt", bits=32)
    if seen and seen != len((await visit.task()).attempts):
        raise failed_precondition(f"attempt {seen} has already ended, so nothing changed")
    request = tasks_pb2.RequeueTaskRequest(id=visit.task_id)
    task = await visit.call(visit.tasks.requeue_task, request)
    return _report(task, "is being stopped, and will be queued again")


async def retry(visit: Visit) -> Response:
    form = await read_form(visit.request)
    request = tasks_pb2.RetryTaskRequest(id=visit.task_id, with_dependants="dependants" in form)
    if "retry_id" in form:
        request.request_id = f"{form['retry_id']} {visit.task_id}"
    new, *dependants = (await visit.call(visit.tasks.retry_task, request)).tasks
    others = f", with {len(dependants)} that depend on it" if dependants else ""
    message = " ".join([f"Submitted as task {new.id}{others}.", *new.notes])
    return done(message, location=task_path(new.id))


async def delete(visit: Visit) -> Response:
    await visit.call(visit.tasks.delete_task, tasks_pb2.DeleteTaskRequest(id=visit.task_id))
    return done(f"Task {visit.task_id} is deleted.", location=visit.link("/tasks"))
