from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slotwise.common.errors import InputError
from slotwise.request.model import (
    And,
    Arithmetic,
    Comparison,
    ComputeUnits,
    Defined,
    Name,
    Not,
    Number,
    Or,
    OrderKey,
    Span,
    String,
    Usage,
)
from slotwise.request.parser import merge_requests, parse_request

REAL_REQUESTS = Path(__file__).parents[3] / "shared/data/requests.txt"


def member(text):
    (compound,) = parse_request(text).alternatives
    (only,) = compound.members
    return only


def equals(name, value):
    return Comparison("==", Name(name), value)


@pytest.mark.parametrize(
    ("text", "expression"),
    [
        ("select[mem>2G]", Comparison(">", Name("mem"), Number(2048))),
        ("select[model=Opteron848]", equals("model", String("Opteron848"))),
        ("hname==node-06.lab", equals("hname", String("node-06.lab"))),
        ('hname == "a b"', equals("hname", String("a b"))),
        ("osver==8.10", equals("osver", Number(8.1))),
        ("cuda==11.8.0", equals("cuda", String("11.8.0"))),
        ("model==7700K", equals("model", String("7700K"))),
        ("mem==2G", equals("mem", Number(2048))),
        ("mem==maxmem", equals("mem", Name("maxmem"))),
        ("ostype>=CENT7", Comparison(">=", Name("ostype"), String("CENT7"))),
        ("cores>sockets", Comparison(">", Name("cores"), Name("sockets"))),
        ("type==any", Number(1)),
        ("ngpus_physical", Name("gpu")),
        ("! defined( lic )", Not(Defined("lic"))),
        ("a || b && !c", Or((Name("a"), And((Name("b"), Not(Name("c"))))))),
        ("1-2-3", Arithmetic("-", Arithmetic("-", Number(1), Number(2)), Number(3))),
        ("1+2*mem", Arithmetic("+", Number(1), Arithmetic("*", Number(2), Name("mem")))),
        ("x==y*2", equals("x", Arithmetic("*", Name("y"), Number(2)))),
        ("r1m<=.5", Comparison("<=", Name("r1m"), Number(0.5))),
    ],
)
def test_a_select_means_what_it_does_in_lsf(text, expression):
    assert [clause.expression for clause in member(text).select] == [expression]


def test_a_select_is_split_into_the_clauses_that_must_all_hold():
    select = member("((a) && mem > 5) && (b || c) select[!d]").select
    assert [clause.text for clause in select] == ["a", "mem > 5", "b || c", "!d"]


def test_rusage_has_units_scopes_and_either_separator():
    usages = member("rusage[mem=1.5 GB/host:tmp=10,lic=2/job:ngpus_excl_p=1/task]").rusage
    assert usages == (
        (
            Usage("mem", 1536, "host"),
            Usage("tmp", 10),
            Usage("lic", 2, "job"),
            Usage("gpu", 1, "slot"),
        ),
    )


def test_a_second_rusage_adds_to_each_alternative_of_the_first():
    assert member("rusage[a=1||b=1] rusage[mem=5]").rusage == (
        (Usage("a", 1), Usage("mem", 5)),
        (Usage("b", 1), Usage("mem", 5)),
    )


@pytest.mark.parametrize("joiner", ["", " ", "\r\n\t", " && ", ", "])
def test_sections_come_in_any_order_spacing_and_case(joiner):
    parts = ["cu[type=rack:maxcus=2]", "SPAN [ ptile = 4 ]", "order[!-mem:ut]", "same[type:model]"]
    parsed = member(joiner.join(parts))
    assert (parsed.cu, parsed.span) == (ComputeUnits("rack", 2), Span("ptile", 4))
    assert (parsed.order, parsed.same) == (
        (OrderKey("mem", True), OrderKey("ut")),
        ("type", "model"),
    )


def test_best_first_is_most_memory_but_least_load():
    order = member("order[mem:-mem:ut:-ut]").order
    assert [key.highest_first for key in order] == [True, False, False, True]


def test_alternatives_hold_compounds():
    request = parse_request("{2*{a} + 4 * {rusage[mem=1]}} || {b} || 1*{} + {c}")
    slots = [[one.slots for one in compound.members] for compound in request.alternatives]
    assert slots == [[2, 4], [0], [1, 0]]


def test_what_is_not_acted_on_is_noted():
    request = parse_request("rusage[a=1:duration=1h:decay=1] affinity[numa(1)] cu[pref=maxavail]")
    for word, note in zip(("duration", "decay", "affinity", "pref="), request.notes, strict=True):
        assert word in note
    assert request.resources == {"a"}


@pytest.mark.parametrize(
    ("text", "cores", "note"),
    [
        ("affinity[core(1)]", 1, ""),
        ("{a Affinity[ thread(1) ]} || {b affinity[core(1)]}", 1, ""),
        ("affinity[core(1):membind=localonly]", 1, "other settings"),
        ("affinity[core(2,exclusive=(socket,injob))*4]", 8, "reserves no slots"),
        ("affinity[socket(1)]", 0, "only core(N)"),
        ("1*{affinity[core(1)]} + {b}", 0, "differs"),
    ],
)
def test_affinity_gives_the_cores_of_each_slot(text, cores, note):
    request = parse_request(text)
    assert request.cores_per_slot == cores
    assert note in request.notes[-1] if note else not request.notes


@pytest.mark.parametrize(
    "text",
    [
        "",
        "select[] rusage[]",
        "select[(2*r15s + 3*r1m + r15m) / 6 < 1.0 && !fs && cpuf > 4.0]",
        "select[type==SOL64 || type==LINUX86] order[r15m:pg] rusage[swp=50:duration=2h:decay=1]",
        "rusage[mem=20:swp=50:duration=1h, license=1:duration=2]",
        "select[ncpus>=8 && maxmem>=64GB && swap>100]",
        "select[gpu_model0=='TeslaV100_SXM2_32GB'] rusage[ngpus_physical=2.00]",
        "span[block=4] span[block=4]",
        "span[hosts=-1]",
        "affinity[thread(2,same=core):cpubind=core:distribute=pack(socket=1)]",
        "affinity[core(1,exclusive=(socket,injob))*4]",
        "rusage[synopsys-dc=1]",
        "select[scratch && tmp>1e4]",
    ],
)
def test_other_strings_that_farms_use_are_understood(text):
    assert len(parse_request(text).alternatives) == 1


@pytest.mark.parametrize(
    ("marked", "cause"),
    [
        ("span[ptile=^'!']", "ptile='!'"),
        ("span[ptile=^4,HP:8]", "each host type"),
        ("span[^stripe]", "stripe"),
        ("span[^gtile=2]", "gtile"),
        ("span[hosts=^2]", "only 1"),
        ("span[ptile=^0]", "from 1"),
        ("span[ptile=8] ^span[hosts=1]", "second span"),
        ("cu[^balance]", "balance"),
        ("cu[type=rack:^excl]", "excl"),
        ("cu[^usablecuslots=4]", "usablecuslots"),
        ("{a} || {b}^@4", r"timed alternative \(@4\)"),
        ("{2*{a} + 1*{b}} ^same[type]", "outside the braces"),
        ("2*{^{a} || {b}}", "can't hold alternatives"),
        ("^{a} + 2*{b}", "only the last"),
        ("^0*{a}", "from 1"),
        ("rusage[mem=^(50 10):duration=(10)]", "multi-phase"),
        ("rusage[bw=1:^threshold=5]", "threshold"),
        ("rusage[^mem]", "needs a value"),
        ("rusage[^slots=2]", "-n"),
        ("rusage[mem=^-1]", "not a size"),
        ("rusage[mem=^nan]", "not a size"),
        ("rusage[lic=^0.5]", "whole number"),
        ("rusage[mem=^99999999999999T]", "over the limit"),
        ("rusage[mem=^1/core]", "/task, /host and /job"),
        ("rusage[mem=1] rusage[^mem=2]", "two amounts"),
        ("^rusgae[mem=1]", "did you mean 'rusage'"),
        ("type==^local", "local"),
        ("mem>^1e999", "too large"),
        ("mem>^'a'", "quoted text"),
        ("select[^-desktop]", "write '!'"),
        ("a || (^-b)", "write '!'"),
        ("select[^2080ti]", "model==2080ti"),
        ("a && !^16gb", "not a condition"),
        ("1<mem^<5", "unexpected '<'"),
        ("select[a ^& b]", "unexpected '&'"),
        ("select^[mem>1", "never closed"),
        ("a &&^", "ends too early"),
        ("__import__^('os')", "unexpected"),
    ],
)
def test_a_refusal_names_the_feature_with_a_caret_under_it(marked, cause):
    text = marked.replace("^", "")
    with pytest.raises(InputError, match=cause) as caught:
        parse_request(text)
    assert str(caught.value).splitlines()[1:] == [f"  {text}", f"  {' ' * marked.index('^')}^"]


@pytest.mark.parametrize(
    "text",
    [
        "(" * 3000 + "a" + ")" * 3000,
        "!" * 3000 + "a",
        "1" + "+1" * 3000,
        "{" * 3000 + "}" * 3000,
        "{a}||" * 65 + "{a}",
        "1*{}+" * 65 + "{}",
        "".join(f"rusage[a{n}=1||b{n}=1]" for n in range(40)),
        "rusage[" + ":".join(f"a{n}=1" for n in range(300)) + "]",
        "999999*{}+2*{}",
        "order[a]" * 300,
        "a" * 40_000,
    ],
    ids=lambda text: text[:12],
)
def test_an_absurd_request_is_refused_in_a_short_message(text):
    with pytest.raises(InputError, match=r"limit|at most") as caught:
        parse_request(text)
    assert len(str(caught.value)) < 300


@pytest.mark.parametrize("form", ["{}x", "mem=={}.x", "rusage[a=1:duration={}x]"])
def test_a_very_long_number_is_dealt_with_in_one_pass(form):
    # A pattern that backtracks over the digits would run into the suite's time limit here.
    for _ in range(5):
        with pytest.raises(InputError):
            parse_request(form.format("1" * 32_000))


def test_a_long_list_of_hosts_is_not_nesting():
    assert len(member(" && ".join(f"hname!=n{n}" for n in range(500))).select) == 500


def test_several_options_merge_and_every_select_holds():
    merged = member(merge_requests(["a || b", " ", "rusage[mem=1]", "c span[hosts=1]"]))
    assert [clause.text for clause in merged.select] == ["a || b", "c"]
    assert (merged.rusage, merged.span) == (((Usage("mem", 1),),), Span("hosts", 1))


def test_a_plain_option_applies_to_every_member_and_alternative():
    merged = merge_requests(["1*{a} + 2*{} || {b}", "linux"])
    assert merged == "1*{select[a] select[linux]} + 2*{select[linux]} || {select[b] select[linux]}"


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        (["1*{a}", "{b}||{c}"], "only one"),
        (["1*{a}+1*{b}", "rusage[lic=1]"], "which member"),
        (["rusage[mem=1]", "rusage[mem=2]"], "two amounts"),
        (["select[a", "]"], "never closed"),
    ],
)
def test_options_that_do_not_merge_are_refused(texts, cause):
    with pytest.raises(InputError, match=cause):
        merge_requests(texts)


@pytest.mark.skipif(not REAL_REQUESTS.exists(), reason="needs the outside data")
def test_every_real_request_is_understood_or_refused_by_name():
    refused = 0
    for line in REAL_REQUESTS.read_text().splitlines():
        features = {"'!'": "ptile='!'", "@": "timed", "=8] span[hosts": "second span"}
        cause = next((name for mark, name in features.items() if mark in line), None)
        if cause:
            refused += 1
            with pytest.raises(InputError, match=cause):
                parse_request(line)
        else:
            assert all(one.members[0].text for one in parse_request(line).alternatives)
    assert refused == 4


PIECES = [
    *("select[", "rusage[", "span[", "order[", "same[", "cu[", "affinity[", "defined("),
    *("mem", "hosts", "ptile", "type", "maxcus", "any", "2G", "1", "0", "1.5", "'x'", "2*{", "@4"),
    *("&&", "||", "==", *"]]{}()+-*/!=<>:, \x1b"),
]


@settings(derandomize=True, max_examples=500, deadline=None)
@given(
    st.binary().map(lambda raw: raw.decode("latin-1"))
    | st.lists(st.sampled_from(PIECES)).map("".join)
)
def test_any_bytes_give_a_request_or_a_refusal(text):
    try:
        request = parse_request(text)
    except InputError as error:
        assert all(line.isprintable() for line in str(error).split("\n"))
    else:
        assert request in {request}
