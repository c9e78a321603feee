import itertools

from tests.support.waiting import wait_until

VCS = "rusage[vcs=1]"
TWO_LICENCES = "resources: {vcs: {shared: 2}}\n"


def apply(desk, text, *options, **more):
    (desk.folder / "farm.yaml").write_bytes(text.encode())
    return desk.farm.cli("apply", desk.folder / "farm.yaml", *options, **more)


def test_apply_shows_the_difference_and_takes_effect_with_no_restart(desk):
    epoch = desk.farm.sql("SELECT epoch FROM leader")
    desk.configure("limits: {cap: {max: {tasks: 1}}}")
    first = desk.blocker()
    desk.until_running(first)
    second = desk.blocker()
    desk.until_pending_for(second, "LIMIT")
    wider = "# Wider\r\nlimits:\r\n  cap: {max: {tasks: 2}}\r\n"

    assert apply(desk, wider, "--dry-run").stdout == "~ limits.cap.max.tasks: 1 -> 2\n"
    assert desk.state(second) == "PENDING"

    assert apply(desk, "\ufeff" + wider).stdout == "~ limits.cap.max.tasks: 1 -> 2\n"
    desk.until_running(first, second)
    assert desk.farm.cli("farm", text=False).stdout == wider.encode()
    assert desk.farm.sql("SELECT epoch FROM leader") == epoch


def test_a_refused_file_names_its_cause_and_changes_nothing(desk):
    desk.configure("queues: {kept: {}}")
    desk.submit("true", queue="kept", hold=True)
    before = desk.farm.sql("SELECT farm_text, farm_version FROM pool")

    typo = apply(desk, "queues:\n  kept:\n    qouta: {slots: 1}\n", check=False)
    assert typo.returncode == 1
    assert "farm.yaml: line 3" in typo.stderr and "quota" in typo.stderr
    stranding = apply(desk, "queues: {other: {}}", check=False)
    assert stranding.returncode == 1 and "'kept' still has tasks" in stranding.stderr
    assert desk.farm.sql("SELECT farm_text, farm_version FROM pool") == before


def test_a_quota_of_a_misspelt_resource_gets_a_warning(desk):
    said = apply(desk, "queues: {a: {quota: {slot: 1}}}", "--dry-run").stderr
    assert "queues.a.quota caps 'slot', which no host has; did you mean 'slots'?" in said


def test_lowering_a_count_stops_new_starts_and_kills_nothing(desk):
    desk.configure(TWO_LICENCES)
    a, b = desk.blocker("a", request=VCS), desk.blocker("b", request=VCS)
    desk.until_running(a, b)

    desk.farm.cli("licences", "set", "vcs", "1")

    later = desk.submit("true", request=VCS)
    desk.until_pending_for(later, "SHARED_RESOURCE")
    assert desk.farm.cli("licences").stdout.splitlines()[1].split() == ["vcs", "2", "1", "0"]
    desk.open("a")
    desk.until_succeeded(a)
    desk.until_succeeded(desk.submit("true"))
    assert desk.state(later) == "PENDING"
    desk.open("b")
    assert [len(task.attempts) for task in desk.until_succeeded(a, b, later)] == [1, 1, 1]


def test_farm_and_apply_both_show_a_count_that_was_set(desk):
    text = "# From the vendor\r\nresources:\r\n  vcs: {shared: 4}  # until May\r\n"
    apply(desk, text)
    desk.farm.cli("licences", "set", "vcs", "2")
    assert desk.farm.json("farm")["text"] == text.replace("4", "2")

    for options, count in ((["--dry-run"], 2), ([], 4)):
        assert apply(desk, text, *options).stdout == "~ resources.vcs.shared: 2 -> 4\n"
        assert int(desk.farm.json("licences")["shared"][0]["count"]) == count
    assert desk.farm.json("farm")["text"] == text
    assert "No difference" in apply(desk, text).stderr


def test_a_count_that_makes_no_sense_is_refused(desk):
    desk.configure(TWO_LICENCES)
    for arguments, cause in ((("vcs", "-1"), "'-1'"), (("vsc", "1"), "'vsc'")):
        done = desk.farm.cli("licences", "set", *arguments, check=False)
        assert done.returncode == 1 and cause in done.stderr


def test_removing_a_limit_and_a_resource_that_are_held_and_adding_them_back_leaks_nothing(desk):
    text = TWO_LICENCES + "limits: {cap: {max: {slots: 2}}}"

    def in_use():
        shown = desk.farm.json("licences")
        return [line["used"] for line in shown["shared"] + shown["limits"]]

    desk.configure(text)
    a, b = desk.blocker("a", request=VCS), desk.blocker("b", request=VCS)
    desk.until_running(a, b)
    apply(desk, "{}")
    desk.open("a")
    desk.until_succeeded(a)
    desk.until_succeeded(desk.submit("true"))

    apply(desk, text)
    # A bot gives its room back only after the result is stored.
    wait_until(lambda: in_use() == [1, 1])
    desk.open("b")
    desk.until_succeeded(b)
    desk.until_idle()
    assert in_use() == [0, 0]
    desk.until_running(desk.blocker(request=VCS), desk.blocker(request=VCS))


def test_200_tasks_that_share_two_licences_never_overlap_more_than_two(desk):
    desk.configure(TWO_LICENCES + "scheduler: {placement: spread}")
    script = "echo 1 >> overlap; sleep 0.01; echo -1 >> overlap"
    arrays = [
        desk.submit(script, request=VCS, array=indexes, dimensions=f"id=bot{bot}")
        for bot, indexes in enumerate(("1-67", "1-67", "1-66"), 1)
    ]

    desk.farm.cli("wait", *arrays)

    steps = list(map(int, (desk.folder / "overlap").read_text().split()))
    assert len(steps) == 400
    assert max(itertools.accumulate(steps)) == 2
    assert desk.farm.json("check")["ok"]
