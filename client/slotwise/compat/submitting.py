"""The steps from options to a stored task that are the same in every front end."""

from collections.abc import Mapping

from slotwise.client import Client, SlotwiseError, Task, TaskSpec
from slotwise.client.connection import default_pool
from slotwise.client.environment import is_utf8
from slotwise.client.specs import to_message
from slotwise.common.errors import FieldError, InputError


def task_of(spec: TaskSpec, options_by_field: Mapping[str, str]) -> Task:
    """Returns the task. An error names the option that the user gave, in place of its field."""
    try:
        return to_message(spec)
    except FieldError as error:
        field = str(error.path[0])
        raise InputError(f"{options_by_field.get(field, field)}: {error}") from None


def storable_variables(env: Mapping[str, str], remarks: list[str]) -> dict[str, str]:
    """Returns the variables that a task can hold, and remarks on the others."""
    kept = {name: value for name, value in env.items() if is_utf8(name + value)}
    for name in sorted(env.keys() - kept.keys()):
        remarks.append(f"the variable {name} is not UTF-8, so the job will not have it")
    return kept


def mail_targets(client: Client, address: str, remarks: list[str]) -> list[str]:
    """Returns what `Task.notify` needs to mail that address, or the user. Mail is only a hint."""
    from slotwise.v1.admin_pb2 import ListChannelsRequest

    channels = client.admin.ListChannels(ListChannelsRequest(pool=default_pool())).channels
    if mail := next((channel for channel in channels if channel.domains), None):
        return [f"{mail.name}:{one}" for one in address.replace(",", " ").split()] or [mail.name]
    remarks.append("this farm sends no mail")
    return []


def drop_mail(task: Task, refusal: SlotwiseError, remarks: list[str]) -> None:
    remarks.append(f"no mail is sent: {refusal.cause}")
    del task.notify[:], task.notify_on[:]
