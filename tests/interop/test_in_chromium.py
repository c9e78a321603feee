"""The dashboard in a real browser. The tests share it, and one farm, which each leaves idle."""

import re
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from slotwise.client.specs import TaskSpec
from slotwise.common.ids import parse_task_id
from slotwise.v1 import pools_pb2
from slotwise.v1.task_pb2 import Task
from slotwise.v1.tasks_pb2 import BatchCancelTasksRequest
from tests.support.ports import free_port
from tests.support.proxy import running_proxy
from tests.support.shell import find_tool
from tests.support.waiting import wait_until

MARKUP = '"><img src=x onerror=alert(1)><i>{{7*7}}</i>'
FARM = """
resources: {vcs: {shared: 1}, %s}
namespaces: {chip: {queues: {default: research}}}
queues:
  company: {}
  research: {parent: company, quota: {slots: 4}}
scheduler: {topology: [%s]}
"""
SPARE_LICENCES = ", ".join(f"a{number}: {{shared: 5}}" for number in range(9))
NO_BROWSER = dict.fromkeys(("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"), "")
# From inside the page, so that no delay of the test's own comes between the change and the click.
CLICK_RETRY_WHEN_A_ROW_GOES = """() => new MutationObserver(() => {
    document.querySelector("main button")?.click();
    window.hasClicked = true;
}).observe(document.querySelector("tbody"), {childList: true})"""
SLEEP = ["sleep", "600"]


def configure(farm, topology="rack"):
    text = FARM % (SPARE_LICENCES, topology)
    farm.client().pools.ApplyFarm(pools_pb2.ApplyFarmRequest(text=text))


@pytest.fixture(scope="module")
def site(new_farm):
    """The pool `default` has bot1, with two GPUs. The pool `lab` has no bot."""
    with new_farm(bots=0) as farm:
        farm.add_backend(pool="lab", wait=False)
        farm.add_bot("-d", "note=<i>bot</i>", "-d", "rack=r1", "--resource", "gpu=2")
        configure(farm)
        yield farm


@contextmanager
def open_page(chromium, url, **options):
    """Fails the test if a script throws or the content security policy blocks anything."""
    problems = []
    with chromium.new_context(base_url=url, **options) as context:
        context.set_default_timeout(60_000)
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("console", lambda line: "Policy" in line.text and problems.append(line.text))
        page.on("dialog", lambda dialog: dialog.accept())
        yield page
    assert problems == []


@pytest.fixture
def page(chromium, site):
    with open_page(chromium, f"http://{site.dashboard}") as page:
        yield page
    site.client().tasks.BatchCancelTasks(BatchCancelTasksRequest(filter={}, force=True))
    wait_until(lambda: not site.sql("SELECT 1 FROM task_to_run"))


def sign_in(page, token, path="/"):
    page.goto(path)
    page.get_by_label("paste a token").fill(token)
    page.get_by_role("button", name="Sign in").click()
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def click(within, name):
    button(within, name).click()


def link(within, name):
    return within.get_by_role("link", name=name, exact=True)


def row(page, key):
    return page.locator(f'tr[data-key="{key}"]')


def visit(page, name):
    page.get_by_role("navigation").get_by_role("link", name=name).click()
    expect(page.locator("h1")).to_contain_text(name)


def expect_told(page, text):
    expect(page.get_by_role("status")).to_contain_text(text)


def start(client, command=SLEEP, **options):
    task_id = client.submit(TaskSpec(command, **options))
    wait_until(lambda: client.get(task_id).state == Task.RUNNING)
    return task_id


def until_exists(name):
    return f"until [ -e {name} ]; do sleep 0.3; done"


def add_dead_letter(site, error="refused"):
    client = site.client()
    ended = client.cancel(client.submit(TaskSpec(["true"], hold=True)))
    ((letter_id,),) = site.sql(
        "INSERT INTO dead_letter (kind, urgency, pool, task_key, error) "
        "VALUES ('enqueue', 0, 'default', %s, %s) RETURNING id",
        parse_task_id(ended.id),
        error,
    )
    return letter_id


def posts_of(page):
    """A list that gathers the addresses of the actions that the page sends from now on."""
    posts = []
    page.on("request", lambda request: request.method == "POST" and posts.append(request.url))
    return posts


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


def test_signing_in_speaks_to_a_browsers_user_and_every_tab_has_the_right_name(site, page):
    page.goto("/queues")
    page.get_by_label("paste a token").fill("wrong")
    click(page, "Sign in")
    expect_told(page, "That token is unknown")
    expect(page.locator("body")).not_to_contain_text("SLOTWISE_TOKEN")

    sign_in(page, f" {site.token('viewer', 'vera')} ", "/queues")
    expect(row(page, "research")).to_contain_text("0 of 4 slots")
    expect(page.locator("main button")).to_have_count(0)
    visit(page, "Overview")
    page.go_back()
    expect(page.locator("h1")).to_have_text("Queues")

    other = page.context.new_page()
    other.goto(site.cli("ui", token=site.token("user", "ann"), env=NO_BROWSER).stdout.strip())
    for tab in other, page:
        expect(tab.locator("header")).to_contain_text("ann · user")
    other.close()

    site.sql("UPDATE web_session SET expires_at = now()")
    expect(page.locator("#sign-in")).to_contain_text("Your sign-in has ended")


def test_a_refresh_keeps_the_users_place_and_the_figures_still_change(site, page):
    client = site.client()
    page.set_viewport_size({"width": 1100, "height": 150})
    sign_in(page, site.admin_token, "/bots")
    box = row(page, "bot1").get_by_label("Deadline")
    box.fill("10m")
    page.evaluate("scrollTo(0, 40)")

    start(client, slots=3)
    expect(row(page, "bot1")).to_contain_text("3 of 8")
    assert page.evaluate("scrollY") == 40

    newcomer = site.add_bot(name="a-first", slots=1)
    expect(page.locator("#bots td.lead")).to_have_text(["a-first", "bot1"])
    expect(box).to_be_focused()
    expect(box).to_have_value("10m")
    page.keyboard.press("Enter")
    expect_told(page, "bot1 takes no new work. Its 1 running task will be evicted in 10m")
    expect(row(page, "bot1")).to_contain_text("Evicts what still runs at")

    row(page, "bot1").locator("td.less").select_text()
    selected = page.evaluate("getSelection().toString()")
    client.pools.UndrainBot(pools_pb2.UndrainBotRequest(bot="bot1"))
    newcomer.stop()
    expect(page.locator("#bots .badge")).to_have_text(["Offline", "Busy"])
    assert "note=" in selected and page.evaluate("getSelection().toString()") == selected


def test_a_double_click_is_one_action(site, page):
    client = site.client()
    older, newer = add_dead_letter(site), add_dead_letter(site)
    failed = client.wait(client.submit(TaskSpec(["false"]))).id
    sign_in(page, site.admin_token, f"/tasks/{failed}")
    posts = posts_of(page)

    button(page, "Retry").dblclick()
    expect(page.locator("#task")).to_contain_text(f"Retry of{failed}")
    visit(page, "Bots")
    button(row(page, "bot1"), "Drain").dblclick()
    expect(row(page, "bot1").locator(".badge")).to_have_text("Drained")
    click(row(page, "bot1"), "Undrain")
    expect_told(page, "bot1 takes work again")
    visit(page, "Queues")
    button(row(page, "research"), "Stop").dblclick()
    click(row(page, "research"), "Resume")
    expect_told(page, "Resumed the queue research")

    # A slow second click comes when the next row has already moved under the pointer.
    visit(page, "Dead letters")
    page.evaluate(CLICK_RETRY_WHEN_A_ROW_GOES)
    button(row(page, newer), "Retry").dblclick()
    expect(row(page, newer)).to_have_count(0)
    visit(page, "Overview")

    assert [url.rpartition("/")[2].partition("?")[0] for url in posts] == (
        ["retry", "drain", "undrain", "stop", "resume", "retry"]
    )
    assert site.sql("DELETE FROM dead_letter RETURNING id") == [(older,)]
    assert len(site.sql("SELECT 1 FROM task WHERE retry_of = %s", parse_task_id(failed))) == 1


def test_a_click_is_not_taken_by_a_row_that_has_just_come_under_the_pointer(site, page):
    older, newer = add_dead_letter(site), add_dead_letter(site)
    sign_in(page, site.admin_token, "/dead-letters")
    posts = posts_of(page)
    button(row(page, newer), "Retry").hover()
    page.evaluate(CLICK_RETRY_WHEN_A_ROW_GOES)

    site.sql("DELETE FROM dead_letter WHERE id = %s", newer)

    page.wait_for_function("() => window.hasClicked")
    visit(page, "Overview")
    assert not posts and site.sql("DELETE FROM dead_letter RETURNING id") == [(older,)]


def test_a_page_says_when_it_is_not_current_and_recovers(chromium, site):
    api = site.add_api()
    with open_page(chromium, f"http://{api.env['SLOTWISE_WEB_LISTEN']}") as page:
        sign_in(page, site.admin_token, "/queues")
        notice = page.locator("#stale")

        api.freeze()
        expect(notice).to_contain_text("slow to answer. What you see is from")
        api.thaw()
        expect(notice).to_be_hidden()

        api.kill()
        link(page, "Licences").click()
        expect(notice).to_contain_text("not answering")
        api.start()
        expect(page.locator("h1")).to_have_text("Licences and limits")
        expect(notice).to_be_hidden()
    api.stop()


def test_a_waiting_tasks_page_follows_its_holders_and_keeps_no_old_error(site, page):
    client, licensed = site.client(), {"request": "rusage[vcs=1]"}
    first = start(client, **licensed)
    second, task = (client.submit(TaskSpec(SLEEP, priority=n, **licensed)) for n in (50, 60))
    page.route("**/why?*", lambda route: route.abort(), times=1)
    sign_in(page, site.admin_token, f"/tasks/{task}")
    why = page.locator("#why")

    expect(why).to_contain_text("not answering")
    expect(why).to_contain_text("Shared resource")
    expect(why.get_by_role("link")).to_have_text([first])
    expect(page.locator("#estimate")).to_be_visible()
    client.cancel(first)
    expect(why.get_by_role("link")).to_have_text([second])


def test_an_owner_steers_a_task_from_its_page(site, page):
    token = site.token("user", "ann")
    ann = site.client(token)
    task = ann.submit(TaskSpec(SLEEP, hold=True, project="chip-a", request="rusage[gpu=1]"))
    sign_in(page, token, f"/tasks/{task}")
    facts, badge = page.locator("#task"), page.locator("h1 + .badge")
    expect(facts).to_contain_text("Projectchip-a")

    click(page, "Release")
    expect(facts).to_contain_text("of CPU time so far")
    expect(facts).to_contain_text("1 gpu on bot1")
    click(page, "Suspend")
    expect(badge).to_have_text("Suspended")
    click(page, "Resume")
    expect(badge).to_have_text("Running")
    click(page, "Requeue")
    expect(facts).to_contain_text("Attempt 2 started on bot1")
    click(page, "Cancel")
    expect(badge).to_have_text("Cancelled")
    click(page, "Delete")
    expect(page.locator("h1")).to_have_text("Tasks")
    assert not site.sql("SELECT 1 FROM task WHERE id = %s", int(task))


def test_a_licence_leads_to_its_holders_and_to_who_waits(site, page):
    client = site.client()
    holder = start(client, request="rusage[vcs=1]")
    waiting = [client.submit(TaskSpec(SLEEP, request="rusage[vcs=1]")) for _ in range(2)]
    start(client)
    sign_in(page, site.admin_token)
    expect(row(page, "vcs")).to_contain_text("None free")

    link(row(page, "vcs"), "2").click()
    expect(page.locator("#work td.lead")).to_have_text(waiting)
    visit(page, "Licences")
    link(row(page, "vcs"), "1").click()
    expect(page.locator("#work td.lead")).to_have_text([holder])


def test_output_and_names_look_as_in_a_terminal_and_output_can_be_downloaded(site, page, tmp_path):
    parts = (
        r"printf ' 10%%\r 55%%\r100%%\ncaf\303'",
        until_exists("one"),
        r"printf '\251 \033[3'",
        until_exists("two"),
        r"printf '1mred\033(B\033[m plain\n'",
        until_exists("three"),
        "echo oops >&2",
    )
    command = ["sh", "-c", "; ".join(parts)]
    task = start(site.client(), command, cwd=tmp_path, name="\x1b[1mbold\x1b[0m name")
    sign_in(page, site.admin_token, f"/tasks/{task}")
    output = page.locator("#output")
    expect(page.locator("h1")).to_have_text(f"Task {task} bold name")

    expect(output).to_have_text("100% caf")
    output.locator("span").first.select_text()
    for step, text in ("one", "100% café"), ("two", "100% café red plain"):
        (tmp_path / step).touch()
        expect(output).to_have_text(text)
    (tmp_path / "three").touch()
    expect(output.locator(".stderr")).to_have_text("oops")
    expect(output.locator(".fg1")).to_have_text("red")
    assert page.evaluate("getSelection().toString()").strip() == "100%"

    with page.expect_download() as download:
        click(page, "Download")
    written = " 10%\r 55%\r100%\ncafé \x1b[31mred\x1b(B\x1b[m plain\noops\n"
    assert download.value.path().read_bytes() == written.encode()


def test_an_action_reports_what_really_happened(site, page, tmp_path):
    sick = site.add_bot(name="sick", slots=1)
    shutil.rmtree(site.folder / "sick")
    (site.folder / "sick").touch()
    (tmp_path / "input").touch()
    site.cli("submit", "-d", "id=sick", "--input", "input", "--", "true", cwd=tmp_path)
    sign_in(page, site.admin_token, "/bots")
    expect(row(page, "sick")).to_contain_text("Unhealthy")

    click(row(page, "sick"), "Drain")
    click(row(page, "sick"), "Undrain")
    expect_told(page, "sick is no longer drained, but it takes no work: it is unhealthy")
    row(page, "sick").get_by_label("Deadline").fill("soon")
    click(row(page, "sick"), "Drain")
    expect_told(page, "'soon' is not a duration")
    row(page, "sick").get_by_label("Deadline").fill("")
    click(row(page, "sick"), "Drain")
    expect_told(page, "sick takes no new work")
    sick.stop()
    expect(row(page, "sick")).to_contain_text("Offline")
    click(row(page, "sick"), "Undrain")
    expect_told(page, "it is offline")

    visit(page, "Queues")
    click(row(page, "research"), "Stop")
    click(row(page, "company"), "Stop")
    click(row(page, "research"), "Resume")
    expect_told(page, "Nothing starts in research yet: the queue company is stopped")
    expect(row(page, "research")).to_contain_text("Stopped with company")
    click(row(page, "company"), "Resume")
    expect(page.locator("#queues .badge")).to_have_count(0)


def test_a_bots_page_has_its_tasks_devices_failures_and_maintenance(site, page):
    client = site.client()
    failed = client.wait(client.submit(TaskSpec(["sh", "-c", "exit 7"]))).id
    task = start(client, request="rusage[gpu=1]")
    sign_in(page, site.admin_token, "/bots")
    link(page, "bot1").click()

    expect(page.locator("#work td.lead")).to_have_text([task])
    expect(page.locator("#devices dd")).to_have_text([f"Task {task}", "Free"])
    expect(page.locator("#failures tr").nth(1)).to_contain_text(
        re.compile(f"{failed}.*code 7", re.S)
    )

    page.get_by_label("From").fill("2099-05-17T14:05")
    page.get_by_label("For", exact=True).fill("4h")
    page.get_by_label("Reason").fill("new disks")
    click(page, "Plan")
    expect_told(page, "1 running task may not have ended")
    expect(page.locator("#notes")).to_contain_text("May 17, 2099, 14:05:00 for 4h: new disks")
    click(page, "Drop maintenance")
    expect(page.locator("#notes")).to_have_count(0)

    link(page, "All that have run here").click()
    expect(page.get_by_label("Bot")).to_have_value("bot1")
    expect(row(page, failed)).to_be_visible()


def test_a_number_leads_to_a_list_of_just_that_many(site, page):
    client = site.client()
    start(client, slots=2, queue="research", array="1-5")
    start(client, slots=1)
    client.submit(TaskSpec(SLEEP, slots=2, namespace="chip"))
    elsewhere = client.submit(TaskSpec(SLEEP, pool="lab", wait_for_capacity=True))
    sign_in(page, site.admin_token)

    def follow(number, count):
        expect(number).to_contain_text(str(count))
        number.click()
        expect(page.locator("#work td.lead, #bots td.lead")).to_have_count(count)
        page.go_back()
        expect(page.locator("h1")).to_have_text("Overview")

    for queue in "company", "research":
        follow(row(page, queue).locator("td.number a").nth(0), 2)
        follow(row(page, queue).locator("td.number a").nth(1), 4)
    for tile, count in ("Running", 3), ("Pending", 4), ("Bots online", 1):
        follow(page.locator(".tile", has_text=tile), count)

    page.get_by_label("Pool").select_option("lab")
    expect(page.locator(".tile", has_text="Pending")).to_have_text("Pending1")
    page.locator(".tile", has_text="Pending").click()
    expect(page.locator("#work td.lead")).to_have_text([elsewhere])
    link(page, elsewhere).click()
    expect(page.locator("h1")).to_contain_text(f"Task {elsewhere}")
    visit(page, "Queues")
    expect(page.get_by_label("Pool")).to_have_value("lab")


def test_a_chart_of_several_days_covers_its_span_and_has_a_gap_for_an_outage(site, page):
    # From five days ago to one day ago, but for the twelve hours that began three days ago.
    site.sql("DELETE FROM pool_sample")
    site.sql(
        "INSERT INTO pool_sample SELECT 'lab', now() - n * interval '1 minute', 8, 4, 2, 0 "
        "FROM generate_series(1440, 7200) AS n WHERE n NOT BETWEEN 3600 AND 4320"
    )
    sign_in(page, site.admin_token, "/?pool=lab")
    link(page, "7d").click()
    chart = page.get_by_role("img", name="Utilization")
    expect(chart).to_contain_text("now")
    expect(page.locator(".choices [aria-current]")).to_have_text("7d")

    def extents(selector):
        script = "paths => paths.map(path => path.getBBox()).map(box => [box.x, box.x + box.width])"
        return chart.locator(selector).evaluate_all(script)

    (left, right), *_ = extents("path[stroke=currentColor]")
    days_ago = [
        7 * (right - x) / (right - left) for ends in extents("path[fill=none]") for x in ends
    ]
    assert days_ago[:4] == pytest.approx([5, 3, 2.5, 1], abs=0.05)
    assert all(age < 0.05 for age in days_ago[4:])


def test_tasks_are_found_by_id_by_part_of_a_name_and_by_their_elements(site, page):
    client = site.client()
    script = '[ "$SLOTWISE_ARRAY_INDEX" != 2 ] && sleep 600'
    array = start(client, ["sh", "-c", script], name="Regress-nightly", array="1-3")
    held = client.submit(TaskSpec(["true"], array="1-120", hold=True))
    sign_in(page, site.admin_token)

    def find(text):
        page.get_by_label("Find a task").fill(text)
        page.keyboard.press("Enter")

    find("regress")
    expect(page.locator("#tasks td.lead")).to_have_text([array])
    page.get_by_label("State").select_option("FAILED")
    expect(page.locator("#tasks td.lead")).to_have_text([array, f"{array}[2]"])
    link(page, array).click()
    expect(page.locator(".grid a")).to_have_class(["active", "bad", "active"])
    link(page, f"{array}[2]: Failed").click()
    expect(page.locator("h1")).to_contain_text(f"Task {array}[2]")

    find(held)
    link(page, "120 waiting").click()
    expect(page.locator("#total")).to_have_text("120 found")
    for name, index in (
        ("Next page", 51),
        ("Next page", 101),
        ("Previous page", 51),
        ("Previous page", 1),
    ):
        page.get_by_role("link", name=name).click()
        expect(page.locator("#tasks td.lead").first).to_have_text(f"{held}[{index}]")


def test_a_workflow_shows_its_graph(site, page):
    ids = site.client().submit_graph(
        [
            TaskSpec(["true"], name="build"),
            TaskSpec(["false"], name="test", after="build", array="1-2"),
            TaskSpec(["true"], name="ship", after="test"),
            TaskSpec(SLEEP, name="report", after_any="test"),
        ]
    )
    sign_in(page, site.admin_token, f"/tasks/{ids[0]}")

    nodes = page.locator(".graph a")
    expect(nodes.locator(".state")).to_contain_text(["Succeeded", "Failed", "Skipped", "Running"])
    expect(page.locator(".graph path")).to_have_class(["", "", "other"])
    nodes.last.focus()
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text(f"Task {ids[3]} report")

    page.set_viewport_size({"width": 390, "height": 800})
    page.reload()
    box = page.locator(".graph [aria-current]").bounding_box()
    assert 0 <= box["x"] <= 390 - box["width"]


def test_usage_is_charted_and_names_who_reserves_much_more_than_they_use(site, page):
    greedy = site.client(site.token("user", "greta"))
    task = greedy.wait(greedy.submit(TaskSpec(["true"], slots=4, project="chip-b")))
    site.sql(
        "UPDATE task_result SET started_at = attempt_ended_at - interval '50 hours', cpus = 1, "
        "idle_slots = 3 WHERE key = %s",
        parse_task_id(task.id),
    )
    sign_in(page, site.admin_token, "/usage")

    expect(row(page, "chip-b").locator(".number").first).to_have_text("200")
    assert page.locator("#chart rect", has_text="chip-b").count() in (3, 4)
    expect(page.locator("#idle-slots td")).to_have_text(["greta", "200", "150", "75%"])


def test_a_backends_refusal_becomes_a_dead_letter_whose_retry_runs_the_task(site, page):
    client = site.client()
    task = client.submit(TaskSpec(["true"], request="cu[maxcus=1]", hold=True))
    configure(site, topology="")
    client.release(task)
    assert client.wait(task, timeout=60).state == Task.ERROR
    sign_in(page, site.admin_token, "/dead-letters")
    expect(page.locator("#dead-letters")).to_contain_text("INVALID_ARGUMENT")

    configure(site)
    click(page, "Retry")

    expect(page.locator("#dead-letters")).to_contain_text("None.")
    (new_id,) = re.findall(r"Submitted as task (\d+)", page.get_by_role("status").inner_text())
    assert client.wait(new_id, timeout=60).state == Task.SUCCEEDED


def test_the_dashboard_works_under_tls_and_behind_a_proxy(chromium, site, tmp_path):
    site.cli("tls", "127.0.0.1", "--out", tmp_path, "--join", tmp_path)
    certificate = {
        "SLOTWISE_TLS_CERT": str(tmp_path / "server.pem"),
        "SLOTWISE_TLS_KEY": str(tmp_path / "server-key.pem"),
    }
    port, client = free_port(), site.client()
    secure = site.add_api(env=certificate, wait=False)
    hidden = site.add_api(env={"SLOTWISE_WEB_URL": f"https://127.0.0.1:{port}"})
    hidden_port = int(hidden.env["SLOTWISE_WEB_LISTEN"].rpartition(":")[2])
    trusting = {"SLOTWISE_TLS_CA": str(tmp_path / "ca.pem")}

    with running_proxy(find_tool("nginx"), tmp_path, port, hidden_port):
        for api, trust, web_port in (
            (secure, trusting, secure.env["SLOTWISE_WEB_LISTEN"].rpartition(":")[2]),
            (hidden, {}, port),
        ):
            url = site.json("ui", env={"SLOTWISE_SERVER": api.address, **trust})["url"]
            task = start(client, ["sh", "-c", "echo hello; sleep 600"])
            with open_page(chromium, url, ignore_https_errors=True) as page:
                page.goto(url)
                page.get_by_label("Find a task").fill(task)
                page.keyboard.press("Enter")
                expect(page.locator("#output")).to_have_text("hello")
                assert page.url == f"https://127.0.0.1:{web_port}/tasks/{task}"
                click(page, "Cancel")
                expect(page.locator("h1 + .badge")).to_have_text("Cancelled")
                with page.expect_download() as download:
                    click(page, "Download")
                assert download.value.path().read_text() == "hello\n"

                # The proxy now answers with an error page of its own.
                api.stop()
                expect(page.locator("#stale")).to_contain_text("not answering")
                expect(page.locator("#output")).to_have_text("hello")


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
    add_dead_letter(site, MARKUP)
    visit(page, "Dead letters")
    shows_as_text("#dead-letters", MARKUP)
    site.sql("DELETE FROM dead_letter")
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
    assert {bot["name"]: bot["state"] for bot in site.json("bots")}["bot1"] in ("IDLE", "BUSY")


def test_on_a_phone_every_page_fits_and_every_action_is_within_reach(site, page):
    client, long = site.client(), "a-rather-long-name-" * 6
    task = start(client, ["sh", "-c", "seq 300 | tr -d '\\n'; sleep 600"], name=long)
    array = client.submit(TaskSpec(SLEEP, array="1-40", after=task))
    add_dead_letter(site, long)
    page.set_viewport_size({"width": 390, "height": 800})
    sign_in(page, site.admin_token)
    off_screen = """controls => controls.filter(one => {
        const box = one.getBoundingClientRect();
        return box.width && !one.closest(".graph, .clip") && (box.left < 0 || box.right > 390);
    }).map(one => one.outerHTML)"""

    paths = [
        "tasks",
        "work",
        "bots",
        "bot?name=bot1",
        "queues",
        "licences",
        "usage",
        "dead-letters",
    ]
    for path in "", *paths, f"tasks/{task}", f"tasks/{array}":
        page.goto(f"/{path}")
        expect(page.locator("main h1")).to_be_visible()
        assert page.locator("a, button, input, select, td").evaluate_all(off_screen) == [], path
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, path
    site.sql("DELETE FROM dead_letter")


def test_a_keyboard_alone_stops_a_queue_and_keeps_its_place(site, page):
    sign_in(page, site.admin_token, "/tasks")
    page.reload()

    def tab_to(target):
        expect(target).to_be_visible()
        for _ in range(30):
            page.keyboard.press("Tab")
            if target.evaluate("one => one === document.activeElement"):
                return page.keyboard.press("Enter")
        pytest.fail("Tab never reached it")

    tab_to(link(page, "Queues"))
    expect(page.locator("main")).to_be_focused()
    tab_to(button(row(page, "research"), "Stop"))
    expect(button(row(page, "research"), "Resume")).to_be_focused()
    expect(page.locator("body")).not_to_have_class("holding")
    page.keyboard.press("Enter")
    expect_told(page, "Resumed the queue research")
