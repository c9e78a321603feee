"""How an item of `map` or `--each` reaches its command, with no farm."""

import os
import subprocess

import pytest

from slotwise.client import TaskSpec
from slotwise.client.items import for_item

ITEM = """it's  $(echo "x"); *"""


@pytest.mark.parametrize(
    "command",
    [
        ["sh", "-c", "--", "printf %s. {}"],
        ["sh", "-c", "-e", "printf %s. {}"],
        ["env", "A=1", "sh", "-eo", "nounset", "-c", "printf %s. {}"],
        ["sh", "-c", 'printf %s "$(printf %s. {})"'],
        ["sh", "-c", 'printf %s "$(printf %s. "{}")"'],
        ["sh", "-c", """printf %s "$( (printf %s '{}') )'" | sed "s/'$/./" """],
        ["sh", "-c", """# It's a comment.\nprintf %s. {}; : ''"""],
        ["sh", "-c", "tr '\\n' . <<END\n{}\nEND"],
        ["sh", "second.sh", "-c", "{}"],
    ],
)
def test_an_item_stays_one_word_of_text(command, tmp_path):
    (tmp_path / "second.sh").write_text('printf %s. "$2"')
    spec = for_item(TaskSpec(command), ITEM)
    printed = subprocess.check_output(spec.command, env=os.environ | spec.env, cwd=tmp_path)
    assert printed.decode() == f"{ITEM}."


def test_a_script_may_follow_an_operand():
    spec = for_item(TaskSpec(["su", "-s", "/bin/sh", "ann", "-c", "wc {}"]), ITEM)
    assert ITEM not in spec.command[-1]
    assert list(spec.env.values()) == [ITEM]


def test_an_item_is_no_template_in_a_path():
    spec = for_item(TaskSpec(["true"], output="{}.%J", error="{}"), "5%Iron%20")
    assert (spec.output, spec.error) == ("5%{percent}Iron%20.%J", "5%{percent}Iron%20")
