import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slotwise.common.errors import InputError
from slotwise.farmfile.selector import parse_selector

LABELS = {"dep": "eng", "example.com/tier": "1"}


@pytest.mark.parametrize(
    ("text", "matches"),
    [
        ("", True),
        ("dep", True),
        ("!dep", False),
        ("! frozen", True),
        ("dep=eng", True),
        (" dep == sales ", False),
        ("dep!=eng", False),
        ("site!=x", True),
        ("dep in (sales,eng)", True),
        ("dep in( sales )", False),
        ("dep notin (eng)", False),
        ("site notin (x)", True),
        ("site in (x)", False),
        ("site=", False),
        ("dep in (eng, x), example.com/tier=1", True),
        ("dep, site", False),
    ],
)
def test_selectors_match_as_in_kubernetes(text, matches):
    assert parse_selector(text).matches(LABELS) is matches


@pytest.mark.parametrize(
    "text",
    ["dep in eng", "dep in ()", "dep in (a", "a,", ",a", "a b", "=a", "!a=b", "a=b=c", "a&&b"],
)
def test_a_malformed_selector_is_refused(text):
    with pytest.raises(InputError, match="malformed selector"):
        parse_selector(text)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.binary().map(lambda raw: raw.decode("latin-1")) | st.text("ain ot(),=!"))
def test_any_bytes_give_a_selector_or_a_refusal(text):
    try:
        selector = parse_selector(text)
    except InputError as error:
        assert str(error).isprintable()
    else:
        assert bool(selector.requirements) == bool(text.strip())
