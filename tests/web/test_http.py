import base64
import socket
import ssl
from urllib.parse import urlsplit

import pytest
from google.protobuf.empty_pb2 import Empty

from slotwise.client.specs import TaskSpec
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

    reply = fetch(site.dashboard, f"/tasks/{task.id}/output", site.admin_token).json()

    text = b"".join(base64.b64decode(chunk["data"]) for chunk in reply["chunks"])
    assert reply["skipped"] and reply["ended"]
    assert 2**18 <= len(text) < 2**21 and client.read_output(task.id)[0].endswith(text)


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
