"""The docs: the commands of the README and the quickstart work, and every link leads somewhere."""

import re

import pytest

from slotwise.api.settings import ApiSettings
from slotwise.backend.settings import BackendSettings
from slotwise.dispatch.settings import WorkerSettings
from tests.support.local import local_farm
from tests.support.shell import REPOSITORY, run_script, shell_blocks

# Installing has tests of its own, and `make test` is this run.
_INSTALLING = re.compile(
    r"^(git clone|cd slotwise$|python3 -m venv|\. \.venv/|pip install).*", re.M
)
_MAKE = f"""
make() {{
    if [ "$1" = hello ]; then mode=--assume-old=.venv/.installed; else mode=--dry-run; fi
    MAKEFLAGS= command make --silent --directory '{REPOSITORY}' "$mode" "$@"
}}
"""


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("README.md", ["hello"]),
        ("docs/quickstart.md", ["hello", "shard 3", "simulating"]),
    ],
)
def test_the_commands_work(page, printed, tmp_path):
    (tmp_path / "examples").symlink_to(REPOSITORY / "examples")
    script = _MAKE + _INSTALLING.sub("", "".join(shell_blocks(page)))
    with local_farm(tmp_path / "home") as local:
        output = run_script(script, cwd=tmp_path, env=local.env | {"XDG_CACHE_HOME": str(tmp_path)})
    assert set(printed) <= set(output.splitlines())


def test_every_setting_is_documented():
    page = (REPOSITORY / "docs/operating.md").read_text()
    fields = ApiSettings.model_fields | BackendSettings.model_fields | WorkerSettings.model_fields
    assert [field for field in fields if f"`SLOTWISE_{field.upper()}`" not in page] == []


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.M | re.S)


def links(page):
    """The file and the anchor of each link that stays in the repository."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    patterns = ("*.md", "docs/*.md", "examples/**/*.md")
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for pattern in patterns
        for page in REPOSITORY.glob(pattern)
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_manual_links_to_every_page():
    docs = (REPOSITORY / "docs").resolve()
    linked = {target for target, _ in links(docs / "README.md")}
    assert set(docs.glob("*.md")) - linked == {docs / "README.md"}
