"""The queue between a command and the service."""

from hypothesis import given, settings
from hypothesis import strategies as st

from slotwise.bot.output import MAX_PIECE_BYTES, OutputBudget, OutputPosition, OutputQueue
from slotwise.tasks.queries.output import MAX_CHUNK_BYTES
from tests.bot.support import stream_of, take, take_all

TAKE = None
writes = st.tuples(
    st.sampled_from([1, 2]), st.sampled_from([1, 1000, MAX_PIECE_BYTES]), st.integers(1, 20)
)


quick = settings(derandomize=True, max_examples=60, deadline=None)


@quick
@given(st.lists(writes | st.just(TAKE), max_size=20), st.sampled_from([0, 100_000, 10**9]))
def test_all_that_is_written_comes_out_in_order_within_the_memory_bound(
    tmp_path_factory, steps, memory_bytes
):
    budget = OutputBudget(free_bytes=memory_bytes)
    output, chunks, written = OutputQueue(budget, 0, lambda: None), [], []
    output.path = str(tmp_path_factory.mktemp("output") / "file")
    for number, step in enumerate(steps):
        if step is TAKE:
            chunks += take(output)
            continue
        stream, size, count = step
        for _ in range(count):
            written.append((stream, bytes([number]) * size))
            assert output.write(*written[-1])
            assert budget.free_bytes > -MAX_PIECE_BYTES
    chunks += take_all(output)
    assert b"".join(chunk.data for chunk in chunks) == b"".join(data for _, data in written)
    assert stream_of(chunks, 2) == b"".join(data for stream, data in written if stream == 2)
    assert [chunk.sequence for chunk in chunks] == list(range(len(chunks)))
    assert all(len(chunk.data) <= MAX_CHUNK_BYTES for chunk in chunks)
    assert budget.free_bytes == memory_bytes
    output.close()


@quick
@given(
    st.lists(writes | st.sampled_from(["offer", "confirm"]), max_size=20),
    st.sampled_from([0, 10**9]),
    st.sampled_from([1_500_000, 10**9]),
)
def test_a_later_bot_sends_the_very_chunks_that_this_one_would_have(
    tmp_path_factory, steps, memory_bytes, limit_bytes
):
    first, later = (
        OutputQueue(OutputBudget(memory_bytes, limit_bytes), 0, lambda: None) for _ in range(2)
    )
    first.path = later.path = str(tmp_path_factory.mktemp("output") / "file")
    positions, written = [OutputPosition(room_bytes=limit_bytes)], []
    first.on_position = positions.append
    for number, step in enumerate(steps):
        if step == "offer":
            first.offer()
            first.tell_position()
        elif step == "confirm":
            take(first)
        else:
            for _ in range(step[2]):
                written.append((step[0], bytes([number]) * step[1]))
                first.write(*written[-1])
    later.restore(positions[-1], written[positions[-1].safe_writes :])
    assert (take_all(later), later.truncated) == (take_all(first), first.truncated)
    first.close()
    later.close()


def test_output_past_the_cap_is_dropped_and_flagged():
    output = OutputQueue(OutputBudget(max_output_bytes=5), 0, lambda: None)
    output.write(1, b"12345")
    assert not output.truncated
    output.write(1, b"6")
    assert output.truncated
    assert stream_of(take_all(output), 1) == b"12345"
