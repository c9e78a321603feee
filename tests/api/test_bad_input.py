"""Whatever is wrong with a request, the answer names it and nothing else comes of it."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode

from slotwise.client.errors import from_status
from tests.api.support import METHODS, chunk, path_of, placement, refused, requests, task
from tests.support.pipeline import payload_of

MIB = 2**20
INT32 = 2**31 - 1
YEARS_101 = {"seconds": 101 * 366 * 86_400}


def inputs(*paths, size_bytes=1):
    return [{"path": path, "sha256": "0" * 64, "size_bytes": size_bytes} for path in paths]


BAD_FIELDS = {
    "command": [[], [""], ["echo", "a\0b"]],
    "env": [{"": "x"}, {"A=B": "x"}, {"A": "\0"}, {"\0": "x"}],
    "cwd": ["/\0", "/" * 4097],
    "submit_dir": ["/\0", "/" * 4097],
    "submit_dir_stamp": [{"files": [{"path": path}]} for path in ("\0", "/etc/x", "../x")]
    + [{"files": [{"path": "a"}] * 17}],
    "name": ["\0", "n" * 501],
    "tags": [["\0"], ["t" * 501], ["t"] * 65],
    "pool": ["\0", "elsewhere"],
    "namespace": ["\0", "elsewhere"],
    "queue": ["\0", "elsewhere"],
    "priority": [-1, 10**9 + 1],
    "time_limit": [{}, {"seconds": -1}, {"nanos": -1}, YEARS_101, {"seconds": 2**63 - 1}],
    "grace": [{"seconds": -1}, {"nanos": 10**9}, YEARS_101],
    "retries": [-1, 1001],
    "array": ["\0", "x", "5-1", "1,1", "1-9:0", "1-9%0", "0-1000000", "33554431", "1," * 100_000],
    "launch": [-1, 3],
    "mem_limit_mib": [-1, 2**40 + 1],
    "slices": [[{}] * 9],
    "after": [
        [{}],
        [{"id": "x"}],
        [{"id": "1\0"}],
        [{"name": "x"}],
        [{"id": "1", "name": "x"}],
        [{"id": "1", "condition": 9}],
        [{"id": "1"}] * 10_001,
    ],
    "inputs": [
        *map(inputs, ["", ".", "/etc/x", "../x", "a/../../x", "a\0", "é/" * 400, "é" * 128]),
        inputs("a", "./a"),
        inputs("a/b/c", "a/b.c", "a/b"),
        inputs("a", "b", "c", size_bytes=2**30),
        inputs(*map(str, range(10_001))),
        [{"path": "a", "sha256": "A" * 64}],
    ],
    "collect": [["/etc/*"], ["../*"], ["\0"], ["x"] * 10_001],
    "stdout_file": [{"path": "\0"}, {"path": "x" * 4097}],
    "stderr_file": [{"path": "\0"}],
}
BAD_SLICE_FIELDS = {
    "dimensions": [["os"], ["os="], ["a=\0"], ["id=a|b"], ["a=b"] * 65, ["a=" + "b" * 2**16]],
    "request": ["\0", "rusage[", "rusage[unknown=1]", "select[" + "(" * 65, " " * 32_769],
    "slots": [-1, 1_000_001],
    "max_slots": [-1, 1_000_001, 1],
    "expire": [{"seconds": -1}, YEARS_101],
}
INVALID = "INVALID_ARGUMENT"
BAD_ENQUEUES = [
    *(
        (INVALID, f"task.{name}", {"task": task(**{name: value})})
        for name, values in BAD_FIELDS.items()
        for value in values
    ),
    *(
        (INVALID, f"task.slices[1].{name}", {"task": task(slices=[{}, {"slots": 2, name: value}])})
        for name, values in BAD_SLICE_FIELDS.items()
        for value in values
    ),
    (INVALID, "task.command", {}),
    (INVALID, "task", {"task": task(command=["x" * 4 * MIB])}),
    (INVALID, "task.cwd", {"task": task(cwd="/", inputs=inputs("a"))}),
    (INVALID, "task.stderr_file", {"task": task(merge_streams=True, stderr_file={"path": "e"})}),
    (INVALID, "request_id", {"task": task(), "request_id": "\0"}),
    (INVALID, "request_id", {"task": task(), "request_id": "r" * 501}),
    ("NOT_FOUND", "task.after", {"task": task(after=[{"id": "999"}])}),
    ("NOT_FOUND", "task.inputs", {"task": task(inputs=inputs("a"))}),
]


async def test_a_bad_task_is_refused_by_field_and_stores_nothing(service):
    for code, field, request in BAD_ENQUEUES:
        with refused(code, field):
            await service.EnqueueTask(**request)

    assert await service.ids() == []
    assert (await service.GetStatus()).push_queue_items == 0


async def test_a_bad_task_fails_alone_in_a_batch_and_with_all_in_an_atomic_one(service):
    batch = [{"task": task()}, *(request for *_, request in BAD_ENQUEUES), {"task": task()}]

    with refused(INVALID, "requests[1].task.command"):
        await service.BatchEnqueueTasks(requests=batch, atomic=True)
    first, *bad, last = (await service.BatchEnqueueTasks(requests=batch)).results

    errors = [from_status(result.status) for result in bad]
    assert [(one.code.name, one.field) for one in errors] == [one[:2] for one in BAD_ENQUEUES]
    assert await service.ids() == [last.id, first.id]


async def test_a_task_at_every_limit_is_stored_as_it_was_sent(service):
    def wide(length, seed=0):
        """Four bytes a character, and hard to compress."""
        return "".join(chr(0x10000 + pow(n + seed, 5, 0xFFFFD)) for n in range(length))

    century = {"seconds": 100 * 365 * 86_400}
    part = {"dimensions": ["a=b"] * 64, "slots": 1_000_000, "expire": century}
    sent = task(
        command=["'\"\\%s{}", "", "\n" * 3 * MIB],
        name=wide(500),
        tags=["NULL", '{"}', "", *(wide(500, seed) for seed in range(61))],
        priority=10**9,
        retries=1000,
        time_limit=century,
        grace={"seconds": 600},
        array="33554430",
        slices=[part] * 8,
    )

    stored = await service.EnqueueTask(task=sent, request_id=wide(500))

    assert all(getattr(stored, field.name) == value for field, value in sent.ListFields())
    assert await service.ids(name=sent.name, tags=sent.tags) == [stored.id]
    await service.run(f"{stored.id}[33554430]")


def test_an_unknown_id_is_not_found(api):
    names = "Get", "Wait", "Cancel", "Hold", "Release", "Move", "Retry", "Explain"
    for task_id in "999999", "999999[1]", "0", "-1", "abc", "9" * 5000, "1[99999999999]":
        for name in names:
            with refused("NOT_FOUND", "id"):
                getattr(api, f"{name}Task")(id=task_id)
        with refused("NOT_FOUND", "id"):
            next(api.StreamOutput(id=task_id))
        with refused("NOT_FOUND", "ids"):
            next(api.WatchTasks(ids=[task_id]))
        with refused("NOT_FOUND", "filter.parent"):
            api.ListTasks(filter={"parent": task_id})


def test_other_bad_requests_are_refused_by_field(api):
    held = api.EnqueueTask(task=task(hold=True)).id
    for name, field, request in [
        ("GetTask", "id", {}),
        ("WaitTask", "timeout", {"id": held, "timeout": {"seconds": -1}}),
        ("ListTasks", "page_size", {"page_size": -1}),
        ("ListTasks", "page_token", {"page_token": "0" * 20 + "9" * 5000}),
        ("ListTasks", "filter.states", {"filter": {"states": [99]}}),
        ("ListTasks", "filter.name", {"filter": {"name": "\0"}}),
        ("ListTasks", "filter.tags", {"filter": {"tags": ["t"] * 65}}),
        ("BatchCancelTasks", "filter", {}),
        ("BatchCancelTasks", "filter.states", {"filter": {"states": [0]}}),
        ("MoveTask", "queue", {"id": held}),
        ("MoveTask", "priority", {"id": held, "priority": -1}),
        ("StreamOutput", "attempt", {"id": held, "attempt": -1}),
        ("StreamOutput", "cursor", {"id": held, "cursor": "1.x"}),
        ("BatchEnqueueTasks", "requests", {"requests": requests(task()) * 10_001}),
        ("BatchExpireSlices", "requests", {"requests": [{}] * 10_001}),
        ("WatchTasks", "ids", {"ids": [held] * 10_001}),
        ("ClaimTasks", "claims", {"claims": [{}] * 10_001}),
        ("AppendOutput", "outputs", {"outputs": [{}] * 10_001}),
        ("ReportResults", "reports", {"reports": [{}] * 10_001}),
        ("ReportAndClaim", "reports", {"reports": [{}] * 10_001}),
        ("ReportAndClaim", "claim.claims", {"claim": {"claims": [{}] * 10_001}}),
        ("SetSharedCount", "count", {"count": -1}),
    ]:
        with refused(INVALID, field):
            next(getattr(api, name)(**request))


def test_a_message_over_64_mib_is_refused_unread(api):
    with refused("RESOURCE_EXHAUSTED", saying=str(64 * MIB)):
        api.EnqueueTask(task=task(command=["x" * 64 * MIB]))


def leaves(descriptor, path=()):
    """The path of fields to each string and number in a message, however deep."""
    for field in descriptor.fields:
        if field.message_type is None:
            yield *path, field
        else:
            yield from leaves(field.message_type, (*path, field))


def plant(message, path, value):
    field, *rest = path
    there = getattr(message, field.name)
    if rest and field.message_type.GetOptions().map_entry:
        key = value if rest[0].name == "key" else "slots"
        if len(rest) > 1:
            plant(there[key], rest[1:], value)
        elif rest[0].name == "value":
            there[key] = value
        else:
            there[key]
    elif rest:
        plant((there or [there.add()])[0] if field.is_repeated else there, rest, value)
    elif field.is_repeated:
        there.append(value)
    else:
        setattr(message, field.name, value)


NOT_UTF_8 = "to be spoilt"
HOSTILE_VALUES = {
    FieldDescriptor.TYPE_STRING: ["a\0b", "\U0010ffff\n'%s\\" * 3000, NOT_UTF_8],
    FieldDescriptor.TYPE_INT32: [-INT32 - 1, INT32],
    FieldDescriptor.TYPE_INT64: [-(2**63), 2**63 - 1],
    FieldDescriptor.TYPE_ENUM: [-1, INT32],
}


def hostile_versions(method, **good):
    """The request with each of its fields spoilt in each way: a description, and the bytes."""
    for path in leaves(method.input_type):
        for value in HOSTILE_VALUES.get(path[-1].type, ()):
            request = GetMessageClass(method.input_type)(**good)
            plant(request, path, value)
            sent = request.SerializeToString().replace(NOT_UTF_8.encode(), b"\xff" * len(NOT_UTF_8))
            yield (method.name, ".".join(field.name for field in path), str(value)[:20]), sent


def test_no_value_in_any_field_of_any_request_is_an_internal_error(own_farm, api):
    ended = api.WaitTask(id=api.EnqueueTask(task=task(command=["echo"])).id).id
    held = api.EnqueueTask(task=task(hold=True)).id
    good_parts = {
        "id": ended,
        "task_id": ended,
        "task": task(hold=True),
        "filter": {"name": "none"},
        "bot": "none",
        "validate_only": True,
        "sha256": "0" * 64,
        "token": {"name": "spare", "role": "viewer"},
        "demand": {"namespace": "default", "queue": "default"},
    }
    special = {
        "MoveTask": {"id": held, "priority": 100},
        "ExpireSlice": {"task_id": held, "reason": "EXPIRED"},
        "BatchExpireSlices": {"requests": [{"task_id": held, "reason": "EXPIRED"}]},
        "BatchEnqueueTasks": {"requests": requests(task(hold=True))},
        "RevokeToken": {},
        "RetryDeadLetter": {},
    }
    cases = {}
    for name, method in METHODS.items():
        usual = {
            key: good_parts[key] for key in good_parts.keys() & method.input_type.fields_by_name
        }
        cases |= hostile_versions(method, **special.get(name, usual))

    def code_of(case):
        send = api.channel.stream_stream(path_of(METHODS[case[0]]))
        try:
            list(send(iter([cases[case]]), metadata=api.metadata, timeout=60))
        except grpc.RpcError as error:
            return "OK" if "no backend leads" in error.details() else error.code().name
        return "OK"

    with ThreadPoolExecutor(8) as threads:
        codes = dict(zip(cases, threads.map(code_of, cases), strict=True))

    fine = {"OK", INVALID, "NOT_FOUND", "FAILED_PRECONDITION", "PERMISSION_DENIED"}
    assert len(codes) > 800
    assert {case: code for case, code in codes.items() if code not in fine} == {}
    assert {code for case, code in codes.items() if case[2] == NOT_UTF_8} == {INVALID}
    assert "Traceback" not in "".join(role.output() for role in own_farm.roles)


@pytest.mark.parametrize("spoilt", ["ClaimTasks", "AppendOutput", "ReportResults"])
async def test_no_value_from_a_bot_fails_its_neighbours_or_wedges_its_task(service, spoilt):
    def calls_of(reservation):
        payload = payload_of(reservation)
        claim = {"payload": payload, "attempt_token": "t" * 16, "placement": placement(0, "a")}
        written = {"attempt": {"task_id": payload.task_id, "attempt_token": "t" * 16}}
        written["chunks"] = [chunk(0, b"x")]
        return {
            "ClaimTasks": {"claims": [claim]},
            "AppendOutput": {"outputs": [written]},
            "ReportResults": {"reports": [written | {"result": {"state": "FAILED"}}]},
        }

    method = METHODS[spoilt]
    count = sum(len(HOSTILE_VALUES.get(path[-1].type, ())) for path in leaves(method.input_type))
    await service.submit(array=f"1-{count}", retries=1)
    await service.drain()
    plays = list(map(calls_of, service.pipeline.backend.reservations.values()))

    for name in "ClaimTasks", "AppendOutput", "ReportResults":
        for number, play in enumerate(plays if name == spoilt else ()):
            case, sent = next(
                itertools.islice(hostile_versions(method, **play[name]), number, None)
            )
            call = service.channel.unary_unary(path_of(method))(sent, metadata=service.metadata)
            assert await call.code() in (StatusCode.OK, StatusCode.INVALID_ARGUMENT), case
        (items,) = plays[0][name]
        await getattr(service, name)(**{items: [play[name][items][0] for play in plays]})

    tasks = (await service.ListTasks(filter={"parent": "1"}, page_size=1000)).tasks
    assert len(tasks) == count and all(one.attempts for one in tasks)
    for one in tasks:
        assert await service.output(one.id) in (b"x", b"xx", b"")


@pytest.mark.parametrize("field", ["cpu_time", "run_time"])
@pytest.mark.parametrize("duration", [YEARS_101, {"seconds": -1}, {"nanos": INT32}])
async def test_a_result_with_an_impossible_duration_is_refused(service, field, duration):
    ref = await service.start(await service.submit())

    assert not await service.report(ref, **{field: duration})
    assert await service.report(ref, **{field: {"seconds": 1}})
