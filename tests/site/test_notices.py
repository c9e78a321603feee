import pytest

from slotwise.client import SlotwiseError, TaskSpec
from slotwise.common.errors import InputError
from slotwise.dispatch.notices import webhook
from slotwise.farmfile.load import load_farm
from slotwise.v1.admin_pb2 import ListChannelsRequest, RetryDeadLetterRequest
from slotwise.v1.stored_pb2 import Notice
from tests.support.waiting import wait_until


@pytest.fixture
def ann(farm, mail, chat, slow):
    for receiver in (mail, chat, slow):
        receiver.seen.clear()
        receiver.accepted.clear()
    return farm.client(farm.token("user", "ann"))


def run(client, script="true", **options):
    return client.wait(client.submit(TaskSpec(["sh", "-c", script], **options))).id


def until_sent(farm):
    wait_until(lambda: not farm.sql("SELECT 1 FROM push_queue WHERE kind = 'notice'"))


def test_a_task_or_a_whole_array_has_one_notice_for_each_event(farm, ann, chat):
    every = {"notify": ["chat", "chat"], "notify_on": "begin,end,failure"}
    array = run(ann, "exit $((SLOTWISE_ARRAY_INDEX == 2))", array="1-3%1", **every)
    retried = run(ann, "exit 3", retries=1, project="chip-a", **every)
    run(ann, notify="chat", notify_on="failure")
    large = ann.submit(TaskSpec(["true", "x" * 20_000], hold=True, notify="chat"))
    # The API forgets what it has cached, and reads the large task's shorter form.
    farm.all("api")[0].restart()
    farm.wait_ready()
    ann.cancel(large)
    until_sent(farm)

    assert sorted(one["text"] for one in chat.accepted) == sorted(
        [
            f"Task {array} of ann has started",
            f"Task {array} of ann has ended: FAILED (1 FAILED, 2 SUCCEEDED)",
            f"Task {retried} of ann has started",
            f"Task {retried} of ann has ended: FAILED, with exit code 3",
            f"Task {large} of ann has ended: CANCELLED",
        ]
    )
    assert {one["task"]["project"] for one in chat.accepted} == {"", "chip-a"}


def test_a_users_text_stays_in_the_body(farm, ann, mail, chat):
    name = "é\r\nBcc: eve@example.net\r\n.\r\n<!channel>"
    task = run(ann, name=name, notify=["mail", "mail:bob", "mail:cy@EXAMPLE.org", "chat"])
    until_sent(farm)

    addresses = sorted(one.recipients for one in mail.accepted)
    assert addresses == [["ann@example.com"], ["bob@example.com"], ["cy@example.org"]]
    for message in mail.accepted:
        assert message["Subject"] == f"Task {task} of ann has ended: SUCCEEDED"
        assert "eve" not in str(message.items()) and "eve@example.net" in message.get_content()
    (posted,) = chat.accepted
    assert (posted["path"], posted["task"]["name"]) == ("/hook-secret", name)
    assert "channel" not in posted["text"]
    assert not farm.client(farm.token("user", "bob")).get(task).notify


@pytest.mark.parametrize(
    ("notify", "complaint"),
    [
        ("chta", "did you mean"),
        ("http://example.com/", "there is no channel"),
        ("chat:http://example.com/", "takes no address"),
        ("mail:ann@example.net", "mail may go to example.com, example.org"),
        ("mail:ann@example.com\nBcc: eve@example.com", "mail may go to"),
        ("mail:eve@example.net,ann@example.com", "mail may go to"),
        ("mail:eve%example.net@example.com", "not a plain mail address"),
        ("mail:", "not a plain mail address"),
    ],
)
def test_only_what_the_farm_file_allows_is_accepted(ann, notify, complaint):
    with pytest.raises(SlotwiseError, match=f"(?i){complaint}"):
        ann.submit(TaskSpec(["true"], notify=notify))


def test_a_farm_file_takes_no_address():
    with pytest.raises(InputError, match="environment variable"):
        load_farm("notify: {chat: {env: 'https://example.com/secret'}}")


def test_the_channels_are_listed_with_the_callers_address(ann):
    channels = ann.admin.ListChannels(ListChannelsRequest()).channels
    addresses = {one.name: one.default_address for one in channels}
    assert addresses == {"mail": "ann@example.com", "chat": "", "slow": ""}


@pytest.mark.parametrize(
    ("channel", "refusal", "outcome"),
    [
        ("chat", 503, "transient"),
        ("chat", 410, "ignore"),
        ("chat", 403, "fatal"),
        ("chat", 302, "fatal"),
        ("mail", "451 4.3.0 later", "transient"),
        ("mail", "550 5.1.1 no such user", "ignore"),
        ("mail", "554 5.7.1 never", "fatal"),
    ],
)
def test_a_refusal_is_transient_ignored_or_fatal(farm, ann, request, channel, refusal, outcome):
    receiver = request.getfixturevalue(channel)
    receiver.refusals.append(refusal)
    run(ann, notify=channel)
    until_sent(farm)

    letters = farm.sql("SELECT id, error FROM dead_letter")
    expected = {"transient": (1, 0), "ignore": (0, 0), "fatal": (0, 1)}[outcome]
    assert (len(receiver.accepted), len(letters)) == expected
    for number, error in letters:
        assert str(refusal)[:3] in error and "hook-secret" not in error
        retried = farm.client().admin.RetryDeadLetter(RetryDeadLetterRequest(id=number))
        until_sent(farm)
        assert (retried.new_task_id, len(receiver.accepted)) == ("", 1)


def test_a_password_in_a_webhooks_url_is_sent_as_basic_authentication(chat, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    for account, header in [("", None), ("ann:p%40ss@", "Basic YW5uOnBAc3M=")]:
        webhook.post(chat.url.replace("//", f"//{account}"), Notice(id="1"), 60)
        posted = chat.accepted.pop()
        assert (posted["path"], posted["authorization"]) == ("/hook-secret", header)


def test_a_channel_that_does_not_answer_delays_nothing_else(farm, ann, slow, chat):
    slow.open.clear()
    run(ann, notify="slow")
    wait_until(lambda: slow.seen)
    run(ann, notify="chat", after=run(ann))
    wait_until(lambda: chat.accepted)
    assert not slow.accepted
    slow.open.set()
    until_sent(farm)
    assert slow.accepted


def test_notices_outlive_a_worker_that_dies_while_sending(farm, ann, mail, chat):
    # Under so short a lease a slow worker may send a notice twice, which the other tests forbid.
    (worker,) = farm.all("worker")
    worker.env["SLOTWISE_QUEUE_LEASE"] = "2s"
    worker.restart()
    del worker.env["SLOTWISE_QUEUE_LEASE"]
    mail.open.clear()
    chat.open.clear()
    run(ann, notify=["mail", "chat"])
    wait_until(lambda: mail.seen and chat.seen)
    worker.kill()
    mail.refusals.append("451 4.4.2 the connection was lost")
    chat.refusals.append(503)
    mail.open.set()
    chat.open.set()
    wait_until(lambda: not mail.refusals and not chat.refusals)
    worker.start()
    until_sent(farm)

    assert mail.accepted[0]["Message-ID"] == mail.seen[0]["Message-ID"]
    assert chat.accepted[0]["id"] == chat.seen[0]["id"]
