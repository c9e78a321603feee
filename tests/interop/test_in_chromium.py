import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from slotwise.client.specs import TaskSpec
from slotwise.common.ids import parse_task_id
from slotwise.v1.task_pb2 import Task
from tests.support.waiting import wait_until

MARKUP = '"><img src=x onerror=alert(1)><i>{{7*7}}</i>'


@pytest.fixture
def page(chromium, site):
    """Fails the test if a script throws or the content security policy blocks anything."""
    problems = []
    with chromium.new_context(base_url=f"http://{site.dashboard}") as context:
        context.set_default_timeout(60_000)
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("console", lambda line: "Policy" in line.text and problems.append(line.text))
        page.on("dialog", lambda dialog: dialog.accept())
        yield page
    assert problems == []


def sign_in(page, token, path="/"):
    page.goto(path)
    page.get_by_label("paste a token").fill(token)
    page.get_by_role("button", name="Sign in").click()
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()


def click(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def visit(page, name):
    page.get_by_role("navigation").get_by_role("link", name=name).click()


def test_ui_signs_a_browser_in_once_and_leaves_no_secret_behind(site, page, tmp_path):
    opener = tmp_path / "browser"
    opener.write_text(f'#!/bin/sh\nprintf %s "$1" > {tmp_path}/opened\n')
    opener.chmod(0o755)
    settings = {"BROWSER": str(opener), "XDG_CACHE_HOME": str(tmp_path)}
    link = site.cli("ui", env=settings).stdout.strip()
    opened, ticket = (tmp_path / "opened").read_text(), link.partition("#ticket=")[2]
    assert ticket not in opened
    assert (tmp_path / "slotwise/sign-in.html").stat().st_mode & 0o077 == 0

    page.goto(opened)

    expect(page.get_by_role("heading", name="Overview")).to_be_visible()
    assert page.url == f"http://{site.dashboard}/"
    kept = str(page.context.storage_state()) + site.all("api")[0].output() + link
    assert site.admin_token not in kept and page.context.cookies() == []
    page.reload()
    click(page, "Sign out")
    expect(page.get_by_role("button", name="Sign in")).to_be_visible()
    page.goto("about:blank")
    page.goto(link)
    expect(page.get_by_role("status")).to_contain_text("already used")


def test_a_wrong_token_is_refused_and_a_right_one_opens_the_page_that_was_asked_for(site, page):
    page.goto("/queues")
    page.get_by_label("paste a token").fill("wrong")
    click(page, "Sign in")
    expect(page.get_by_role("status")).to_contain_text("unknown or revoked")

    sign_in(page, f" {site.token('viewer')} ", "/queues")

    expect(page.get_by_role("row", name="research")).to_contain_text("0 of 4 slots")
    expect(page.locator("main button")).to_have_count(0)
    visit(page, "Overview")
    expect(page.locator("svg[role=img]")).to_have_count(3)
    page.go_back()
    expect(page.get_by_role("heading", name="Queues", level=1)).to_be_visible()


def test_a_task_page_follows_the_task_from_its_wait_to_its_retry(site, page, tmp_path):
    token = site.token("user", "ann")
    ann, licensed = site.client(token), {"request": "rusage[vcs=1]", "cwd": tmp_path}
    holder = ann.submit(TaskSpec(["sleep", "600"], **licensed))
    wait_until(lambda: ann.get(holder).attempts)
    script = (
        r"printf '\033[1mcaf\303'; until [ -e go ]; do sleep 0.1; done; "
        r"printf '\251\n'; sleep 0.2; echo oops >&2; sleep 600"
    )
    task = ann.submit(TaskSpec(["sh", "-c", script], **licensed))

    sign_in(page, token, f"/tasks/{task}")
    expect(page.locator("#why")).to_contain_text("Shared resource")
    expect(page.locator("#why").get_by_role("link", name=holder).first).to_be_visible()

    ann.cancel(holder)
    expect(page.locator("#output")).to_have_text("caf")
    (tmp_path / "go").touch()
    expect(page.locator("#output")).to_have_text("café\noops\n")
    expect(page.locator("#output .stderr")).to_have_text("oops\n")
    expect(page.locator("#task .timeline")).to_contain_text("Attempt 1 started on bot1")

    click(page, "Cancel")
    assert ann.wait(task, timeout=60).state == Task.CANCELLED
    click(page, "Retry")
    expect(page.locator("dl").first).to_contain_text(f"Retry of{task}")
    again = ann.cancel(page.url.rpartition("/")[2])
    assert ann.wait(again.id).retry_of == task


def test_filters_and_pages_lead_to_an_element_of_an_array(site, page):
    client = site.client()
    array = client.submit(TaskSpec(["true"], array="1-60", tags="nightly", hold=True))
    client.cancel(client.submit(TaskSpec(["true"], tags="nightly", hold=True)))
    sign_in(page, site.admin_token, "/tasks")

    page.get_by_label("Tag").fill("nightly")
    click(page, "Filter")
    page.wait_for_url("**/tasks?tag=nightly")
    expect(page.locator("#tasks td a")).to_have_count(2)
    page.get_by_label("State").select_option("WAITING")
    expect(page.locator("#tasks td a")).to_have_text([array])
    page.locator("#tasks td a").click()
    page.get_by_role("link", name="60 waiting").click()
    expect(page.locator("#tasks td a")).to_have_count(50)
    page.get_by_role("link", name="Next page").click()
    page.get_by_role("link", name=f"{array}[60]").click()
    expect(page.locator("#why")).to_contain_text("Held")
    client.cancel(array)


def test_an_operator_drains_a_bot_stops_a_queue_and_retries_a_dead_letter(site, page):
    client = site.client()
    ended = client.cancel(client.submit(TaskSpec(["true"], hold=True)))
    site.sql(
        "INSERT INTO dead_letter (kind, urgency, pool, task_key, error) "
        "VALUES ('enqueue', 0, 'default', %s, %s)",
        parse_task_id(ended.id),
        MARKUP,
    )
    sign_in(page, site.admin_token, "/bots")

    page.get_by_label("Deadline").fill("soon")
    click(page, "Drain")
    expect(page.get_by_role("status")).to_contain_text("'soon' is not a duration")
    page.get_by_label("Deadline").fill("10m")
    click(page, "Drain")
    expect(page.locator("#bots .badge")).to_have_text("Drained")
    click(page, "Undrain")
    expect(page.locator("#bots .badge")).to_have_text("Idle")

    visit(page, "Queues")
    research = page.get_by_role("row", name="research")
    research.get_by_role("button", name="Stop").click()
    expect(research).to_contain_text("Stopped")
    click(page, "Resume")
    expect(research).not_to_contain_text("Stopped")

    visit(page, "Dead letters")
    expect(page.locator("#dead-letters")).to_contain_text(MARKUP)
    click(page, "Retry")
    expect(page.get_by_role("status")).to_contain_text("Submitted as task")
    expect(page.locator("#dead-letters")).to_contain_text("None.")


def test_what_users_write_is_shown_as_text(site, page):
    client = site.client()
    task = client.wait(client.submit(TaskSpec(["echo", MARKUP], name=MARKUP, tags=MARKUP)))
    sign_in(page, site.admin_token, f"/tasks/{task.id}")

    def shows_as_text(selector, text):
        expect(page.locator(selector)).to_contain_text(text)
        expect(page.locator("main img, main i")).to_have_count(0)

    shows_as_text("h1", MARKUP)
    shows_as_text("#output", MARKUP)
    page.locator("a.badge").click()
    shows_as_text("#tasks", MARKUP)
    expect(page.get_by_label("Tag")).to_have_value(MARKUP)
    visit(page, "Bots")
    shows_as_text("#bots", "note=<i>bot</i>")
    page.goto("/tasks?state=<i>x")
    shows_as_text("#error", "<I>X")


def test_a_page_on_another_port_gets_no_credential_and_cannot_act(site, page):
    heard = []

    class Neighbour(BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(self.headers)
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            action = f"http://{site.dashboard}/bots/drain?bot=bot1"
            self.wfile.write(f"<form method=post action='{action}'><button>Win".encode())

    sign_in(page, site.admin_token)
    with ThreadingHTTPServer(("127.0.0.1", 0), Neighbour) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{server.server_port}/")
        assert page.evaluate("localStorage.length") == 0
        with page.expect_response(re.compile("/bots/drain")) as response:
            click(page, "Win")
        server.shutdown()

    assert response.value.status == 403
    assert not heard[0]["Cookie"] and not heard[0]["Authorization"]
    assert site.json("bots")[0]["state"] in ("IDLE", "BUSY")


def test_on_a_narrow_screen_the_menu_has_its_own_row_and_the_page_fits(site, page):
    page.set_viewport_size({"width": 380, "height": 800})
    sign_in(page, site.admin_token, "/bots")
    brand, menu = (page.locator(part).bounding_box() for part in (".brand", "nav"))
    assert menu["y"] >= brand["y"] + brand["height"]
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
