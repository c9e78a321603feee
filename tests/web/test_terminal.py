from itertools import count

import pytest

from slotwise.v1.task_pb2 import OutputChunk
from slotwise.web.output_pages import MAX_BYTES, MAX_LINES, last_lines
from slotwise.web.terminal import Screen, plain

CASES = {
    "plain\ttext\r\nmore": "plain\ttext\nmore",
    "\x1b[1;31mbad\x1b[0m ok": "<bold fg1>bad</> ok",
    "\x1b[32mgreen\nstill\x1b(B\x1b[m not": "<fg2>green</>\n<fg2>still</> not",
    "\x1b[38;5;9mx\x1b[39;48;2;0;0;170my": "<fg9>x</><bg4>y</>",
    "\x1b[7mreverse": "<fg0 bg7>reverse</>",
    " 10%\r 55%\r100%\ndone": "100%\ndone",
    "longer\rab": "abnger",
    "longer\r\x1b[Kab": "ab",
    "longer\x1b[2K\x1b[1Gab": "ab",
    "a 1%\nb 1%\n\x1b[2Aa 9%\n\x1b[1Bend": "a 9%\nb 1%\nend",
    "one\ntwo\nthree\x1b[1F\x1b[Jlast": "one\nlast",
    "ab\b\bc\x1b[3Cd": "cb  d",
    "kept\x1b[H\x1b[2J\n\x1b[?25lhidden cursor": "kept\nhidden cursor",
    "\x1b]0;title\x07a\x1b]8;;http://x\x1b\\link\x1b]8;;\x1b\\": "alink",
    "caf\u00e9 \U0001f600\x07\x00": "caf\u00e9 \U0001f600",
    "a\x1b[999999999Cb": "a" + " " * 499 + "b",
}


def marked(lines):
    return "\n".join(
        "".join(f"<{look}>{text}</>" if look else text for look, text in line.runs())
        for line in lines
    )


def shown(*chunks):
    screen, keys = Screen(), map(str, count())
    for stream, data in chunks:
        screen.write(data, stream, keys)
    return marked(screen.lines)


@pytest.mark.parametrize(("written", "expected"), CASES.items())
def test_output_looks_as_in_a_terminal_wherever_it_is_split(written, expected):
    data = written.encode()
    for cut in range(len(data)):
        assert shown(("stdout", data[:cut]), ("stdout", data[cut:])) == expected
    assert shown(*(("stdout", bytes([byte])) for byte in data)) == expected


def test_one_stream_does_not_break_a_code_of_the_other():
    chunks = ("stdout", b"\x1b[3"), ("stderr", b"oops "), ("stdout", b"2mfine \xff")
    assert shown(*chunks) == "<stderr>oops </><fg2>fine \ufffd</>"


def test_a_name_loses_its_codes_and_nothing_else():
    assert plain("\x1b[31mred\x1b(B\x1b[m <b>\r\x1b]0;x\x07 \x1b[3") == "red <b> 3"


def test_only_the_end_is_shown_and_a_line_keeps_its_key_as_more_comes():
    def chunk(sequence, numbers):
        data = "".join(f"{number}\n" for number in numbers).encode()
        return OutputChunk(stream=OutputChunk.STDOUT, sequence=sequence, data=data)

    chunks = [chunk(0, range(5000)), chunk(1, range(5000, 5500))]
    (before, is_cut), (after, _) = last_lines(chunks[:1]), last_lines(chunks)
    assert is_cut and len(before) <= MAX_LINES and marked(after[-1:]) == "5499"
    keys = [{marked([line]): line.key for line in lines} for lines in (before, after)]
    assert keys[0]["4500"] == keys[1]["4500"] and len(set(keys[1].values())) == len(after)

    (line,), is_cut = last_lines([OutputChunk(stream=OutputChunk.STDOUT, data=b"x" * 2**20)])
    assert is_cut and len(line.characters) == MAX_BYTES
    assert last_lines([]) == ([], False)
