import re
import socket
import ssl
from urllib.parse import urlsplit

import pytest
from google.protobuf.empty_pb2 import Empty

from slotwise.client.specs import TaskSpec
from slotwise.v1.pools_pb2 import ListWorkRequest
from slotwise.v1.tasks_pb2 import BatchCancelTasksRequest, ListTasksRequest, TaskFilter
from slotwise.web.store import read_history
from tests.support.http import fetch
from tests.support.waiting import wait_until


def with_session(site, key, path="/bots", **more):
    return fetch(site.dashboard, path, headers={"Authorization": f"Session {key}"}, **more)


def new_session(site):
    return fetch(site.dashboard, "/sign-in", form={"token": site.admin_token}).json()["session"]


def test_a_session_ends_when_it_is_signed_out_or_old_and_its_token_is_not_stored(site):
    signed_out, old = new_session(site), new_session(site)
    stored = b"".join(b"".join(row) for row in site.sql("SELECT sealed_token FROM web_session"))
    assert stored and site.admin_token.encode() not in stored

    with_session(site, signed_out, "/sign-out", form={})
    assert [with_session(site, key).status for key in (signed_out, old)] == [401, 200]
    site.sql("UPDATE web_session SET expires_at = now()")
    assert with_session(site, old).status == 401
    new_session(site)
    assert site.sql("SELECT count(*) FROM web_session") == [(1,)]


def test_a_ticket_is_no_session_and_a_session_is_no_ticket(site):
    ticket = site.client().dashboard.CreateSignInTicket(Empty()).ticket
    assert with_session(site, ticket).status == 401
    assert fetch(site.dashboard, "/sign-in", form={"ticket": new_session(site)}).status == 401
    assert fetch(site.dashboard, "/sign-in", form={"ticket": ticket}).status == 200


def test_no_browser_is_signed_in_by_another_site(site):
    headers, form = {"Sec-Fetch-Site": "same-site"}, {"token": site.admin_token}
    assert fetch(site.dashboard, "/sign-in", form=form, headers=headers).status == 403


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/", 200),
        ("/static/app.css", 200),
        ("/static/app.py", 404),
        ("/nowhere", 404),
        ("/tasks/", 404),
        ("/bots/drain?bot=bot1", 404),
        ("/tasks/99999999", 404),
        ("/tasks/twelve/output", 404),
        ("/tasks/1/output?attempt=99999999999", 400),
        ("/tasks?state=asleep", 400),
        ("/tasks?page=-1", 400),
        ("/tasks?name=%00", 400),
        ("/tasks?name=%ff&state=+pending+", 200),
        ("/?span=forever", 400),
        ("/?pool=nowhere", 200),
        ("/bots?pool=nowhere", 400),
        ("/bot?name=nobody", 404),
        ("/bot/failures?name=%25", 200),
        ("/work?state=asleep", 400),
        ("/work?page=x", 400),
        ("/work?queue=nowhere&resource=none&page=999", 200),
        ("/usage?by=colour", 400),
        ("/usage?measure=licence&span=90d", 200),
        ("/find?q=99999999999999999999", 303),
        ("/tasks?page=5&back=%0A%0Ax", 200),
    ],
)
def test_any_address_gets_a_clear_answer_under_the_strict_policy(site, path, status):
    reply = fetch(site.dashboard, path, site.admin_token)
    assert reply.status == status
    policy = reply.headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    assert reply.headers["Cache-Control"] == "no-store"


def test_an_oversized_form_is_refused(site):
    reply = fetch(site.dashboard, "/sign-in", form={"token": "x" * 10_000})
    assert reply.status == 400 and "8192 bytes" in reply.json()["error"]


def test_a_long_log_is_shown_from_near_its_end(site):
    client = site.client()
    task = client.wait(client.submit(TaskSpec(["seq", "1000000"])))

    shown, whole = (
        fetch(site.dashboard, f"/tasks/{task.id}/{part}", site.admin_token).text
        for part in ("output", "download")
    )

    notice, *lines = re.sub("<[^>]*>", "", shown).strip().splitlines()
    assert "left out" in notice and lines == whole.splitlines()[-1999:]
    assert whole.encode() == client.read_output(task.id)[0]


def test_a_reused_result_names_its_source_and_shows_the_end_of_that_output(site, tmp_path):
    client = site.client()
    (tmp_path / "input").touch()
    spec = TaskSpec(["seq", "100000"], reuse=True, inputs=tmp_path / "input")
    source, reuse = (client.wait(client.submit(spec)).id for _ in range(2))

    page, output = (
        fetch(site.dashboard, f"/tasks/{reuse}{part}", site.admin_token).text
        for part in ("", "/output")
    )

    assert f'Result of</dt><dd><a href="/tasks/{source}">' in page and ">100000\n" in output


def test_a_share_of_a_gpu_is_shown_as_it_is(site):
    client = site.client()
    task = client.submit(TaskSpec(["sleep", "600"], gpus=0.25))
    wait_until(lambda: client.get(task).attempts)
    # An earlier test's task may hold its slot for a moment after its result.
    wait_until(lambda: client.pools.ListWork(ListWorkRequest()).running == 1)
    for path, words in {
        "/": "0.25 of 2",
        "/bots": "0.25 of 2 gpu",
        "/bot?name=bot1": f"Task {task} (0.25)",
        "/queues": "0.25 gpu",
        "/licences": "1 of 6 slots",
        "/work?bot=bot1&resource=gpu": "holding 0.25 gpu",
        f"/tasks/{task}": "0.25 gpu on bot1",
    }.items():
        assert words in re.sub("<[^>]*>", "", fetch(site.dashboard, path, site.admin_token).text)
    client.wait(client.cancel(task).id)


def test_undrain_says_that_it_drops_planned_maintenance(site):
    def post(action, **form):
        return fetch(site.dashboard, f"/bots/{action}?bot=bot1", site.admin_token, form=form).json()

    post("maintenance", start="2099-05-17T14:05", length="4h")
    post("drain")
    page = fetch(site.dashboard, "/bots", site.admin_token).text
    told = post("undrain")["message"]

    assert "Undrain and drop maintenance" in page
    assert told == "bot1 takes work again. Dropped its 1 maintenance window."
    assert post("undrain")["message"] == "bot1 takes work again."


def test_a_retry_whose_answer_was_lost_is_not_made_again(site):
    client = site.client()
    task = client.cancel(client.submit(TaskSpec(["true"], hold=True)))

    first, repeat, other = (
        fetch(site.dashboard, f"/tasks/{task.id}/retry", site.admin_token, form=form).json()
        for form in ({"retry_id": "a"}, {"retry_id": "a"}, {"retry_id": "b"})
    )

    assert first["location"] == repeat["location"] != other["location"]
    for reply in first, other:
        client.wait(client.cancel(reply["location"].rpartition("/")[2]).id)


def test_part_of_a_name_is_text_and_also_narrows_a_cancel(site):
    client = site.client()
    ids = [client.submit(TaskSpec(["true"], name=name, hold=True)) for name in ("A_%z", "axyz")]
    wanted = TaskFilter(name_part="a_%")

    assert [
        task.id for task in client.tasks.ListTasks(ListTasksRequest(filter=wanted)).tasks
    ] == ids[:1]
    assert client.tasks.BatchCancelTasks(BatchCancelTasksRequest(filter=wanted)).cancelled == 1
    assert not client.cancel(ids[1]).notes


def test_the_list_of_work_has_each_task_once_across_its_pages(site):
    client = site.client()
    ids = [
        client.submit(
            TaskSpec(["sleep", "600"], queue="research", slots=2, array="1-3", priority=priority)
        )
        for priority in (50, 60)
    ]

    def page(token="", **wanted):
        return client.pools.ListWork(ListWorkRequest(page_size=4, page_token=token, **wanted))

    wait_until(lambda: (work := page(queue="company")).running == 2 and work.pending == 4)
    first = page(queue="company")
    items = [*first.items, *page(first.next_page_token, queue="company").items]
    assert sorted(item.task_id for item in items) == sorted(f"{n}[{i}]" for n in ids for i in "123")
    limited = page(limit="each_user", scope=items[0].user)
    assert (limited.running, limited.pending, limited.held["slots"]) == (2, 0, first.held["slots"])
    assert (
        not page(queue="default").items and not page(limit="each_user", scope="no-such-user").items
    )
    for task_id in ids:
        client.wait(client.cancel(task_id).id)


def test_the_backend_samples_the_load_and_deletes_samples_after_a_week(site):
    site.sql("INSERT INTO pool_sample VALUES ('default', now() - interval '8 days', 0, 0, 0, 0)")
    client = site.client()
    array = client.submit(TaskSpec(["sleep", "600"], slots=3, array="1-5"))
    query = "SELECT 1 FROM pool_sample WHERE (slots, slots_used, pending) = (8, 6, 3)"
    wait_until(lambda: site.sql(f"{query} AND oldest_wait_seconds > 0"))
    client.wait(client.cancel(array).id)
    assert not site.sql("SELECT 1 FROM pool_sample WHERE sampled_at < now() - '1d'::interval")


async def test_a_week_of_samples_becomes_a_few_points_that_keep_their_peaks(database):
    await database.run(
        "INSERT INTO pool_sample SELECT 'p', now() - n * interval '15 s', 8, 2, "
        "CASE WHEN n = 1234 THEN 900 ELSE 1 END, 0 FROM generate_series(0, 40000) AS n"
    )
    points = await read_history(database, "p", 7 * 86400)
    assert 200 < len(points) <= 241 and points[0].seconds_ago > points[-1].seconds_ago
    assert {point.utilization for point in points} == {0.25}
    assert sorted(point.pending for point in points)[-2:] == [1, 900]


def start_api(site, **settings):
    settings = {"SLOTWISE_DATABASE_URL": site.database_url, **settings}
    return site.cli("serve", "api", "--listen", site.free_address(), env=settings, check=False)


def test_the_api_does_not_start_with_a_dashboard_that_is_unsafe_or_cannot_listen(site):
    exposed = start_api(site, SLOTWISE_WEB_LISTEN="0.0.0.0:0")
    assert exposed.returncode == 1 and "SLOTWISE_TLS_CERT" in exposed.stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = start_api(site, SLOTWISE_WEB_LISTEN=f"127.0.0.1:{taken.getsockname()[1]}")
    assert busy.returncode == 1 and "cannot serve the dashboard" in busy.stderr


def test_a_replica_with_a_certificate_serves_https_and_knows_the_other_ones_sessions(
    site, tmp_path
):
    site.cli("tls", "127.0.0.1", "--out", tmp_path, "--join", tmp_path)
    api = site.add_api(
        env={
            "SLOTWISE_TLS_CERT": str(tmp_path / "server.pem"),
            "SLOTWISE_TLS_KEY": str(tmp_path / "server-key.pem"),
        }
    )
    trusting = {"SLOTWISE_SERVER": api.address, "SLOTWISE_TLS_CA": str(tmp_path / "ca.pem")}
    url = urlsplit(site.json("ui", env=trusting)["url"])
    tls = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    headers = {"Authorization": f"Session {new_session(site)}"}

    assert url.scheme == "https"
    assert fetch(url.netloc, "/tasks", headers=headers, tls=tls).status == 200
    assert api.stop() == 0


def test_a_project_and_its_hours_lead_to_its_tasks(site):
    client = site.client()
    ours, _ = (client.wait(client.submit(TaskSpec(["true"], project=name))) for name in "pq")

    usage = fetch(site.dashboard, "/usage", site.admin_token).text
    assert '<a href="/tasks?project=p">p</a>' in usage
    assert '<td class="number"><a href="/tasks?project=p">' in usage
    for query in ("project=p", "project=p&state=succeeded"):
        page = fetch(site.dashboard, f"/tasks?{query}", site.admin_token).text
        assert re.findall(r'<tr data-key="(\d+)"', page) == [ours.id]
