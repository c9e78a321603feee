"""Shorter forms of a large task, which are stored beside it so that few calls need read it all."""

from google.protobuf.internal.containers import RepeatedScalarFieldContainer

from slotwise.v1.task_pb2 import Task

SMALL_BYTES = 16 * 2**10
"""A task, or a shorter form of one, that is no bigger than this is not shortened further."""

_COMMAND_LENGTH = 2000
_TEXT_LENGTH = 500
_ITEMS_KEPT = 20


OUTPUT_FIELDS = range(Task.ID_FIELD_NUMBER, 100)
"""The numbers of the fields that only the service may set."""

_PUBLIC_OPTIONS = """
    reuse caches checkpoint
    project notify_on retry_on begin_time begin_after
    interactive tty image
    command cwd submit_dir submit_dir_stamp name tags pool namespace queue priority time_limit
    grace retries array launch mem_limit_mib slices after hold collect stdout_file stderr_file
    cpu_limit singleton make_folders
    warning_signal make_cwd exclusive no_rerun merge_streams""".split()  # noqa: SIM905
PRIVATE_OPTIONS = frozenset(
    field.name
    for field in Task.DESCRIPTOR.fields
    if field.number not in OUTPUT_FIELDS and field.name not in _PUBLIC_OPTIONS
)
"""The options that only a task's bot, its owner and admins get, such as `env` and `inputs`.

A new option is one of these. List it as public if other users may see it, or if a transition reads
it: an outline has no private options but `notify`.
"""


def without_private_fields(task: Task) -> Task:
    """A copy of the task without its private options, or the task itself if it has none."""
    present = [field.name for field, _ in task.ListFields() if field.name in PRIVATE_OPTIONS]
    public = _copy(task) if present else task
    for name in present:
        public.ClearField(name)  # type: ignore[arg-type]
    return public


def outline_of(task: Task) -> Task:
    """The task without what only its bot needs. Its slices, array and tags are complete."""
    outline = _copy(without_private_fields(task))
    outline.notify[:] = task.notify
    if outline.ByteSize() > SMALL_BYTES:
        outline.abridged = True
        _keep_start(outline.command, _COMMAND_LENGTH)
        _keep_start(outline.collect, _TEXT_LENGTH)
        del outline.after[_ITEMS_KEPT:]
    # A message keeps the memory of the fields that it once had.
    return _copy(outline)


def summary_of(outline: Task) -> Task:
    """The outline with the start of each long field, which is enough for a listing."""
    summary = _copy(outline)
    _keep_start(summary.tags, _COMMAND_LENGTH)
    summary.array = summary.array[:_TEXT_LENGTH]
    for part in summary.slices:
        part.request = part.request[:_TEXT_LENGTH]
        _keep_start(part.dimensions, _TEXT_LENGTH)
    return _copy(summary)


def _copy(task: Task) -> Task:
    copy = Task()
    copy.CopyFrom(task)
    return copy


def _keep_start(texts: RepeatedScalarFieldContainer[str], length: int) -> None:
    """Keeps about so many characters, counting one more for each text."""
    kept = []
    for text in texts:
        if length <= 0:
            break
        kept.append(text[:length])
        length -= len(text) + 1
    texts[:] = kept
