"""What a notice says."""

from slotwise.v1.stored_pb2 import Notice


def headline(notice: Notice) -> str:
    """One line for a subject or a chat. It has nothing that the task's user wrote."""
    news = "has started" if notice.state == "RUNNING" else f"has ended: {notice.state}"
    if notice.exit_code:
        news += f", with exit code {notice.exit_code}"
    if counts := sorted(notice.array_counts.items()):
        news += f" ({', '.join(f'{count} {state}' for state, count in counts)})"
    return f"Task {notice.task_id} of {notice.user} {news}"


def facts(notice: Notice) -> dict[str, object]:
    return {
        "id": notice.task_id,
        "name": notice.name,
        "user": notice.user,
        "project": notice.project,
        "queue": notice.queue,
        "state": notice.state,
        "time": notice.time.ToJsonString(),
        "exit_code": notice.exit_code if notice.HasField("exit_code") else None,
        "message": notice.message,
        "array_counts": dict(notice.array_counts),
    }
