"""What a gang's launcher finds. tests/interop has the real launchers."""

from slotwise.client import Output, Task, TaskSpec
from slotwise.terminal.labels import labelled


def run(client, script, **options):
    task = client.wait(client.submit(TaskSpec(["sh", "-ec", script], **options)))
    stdout, stderr = client.read_output(task.id)
    assert task.state == Task.SUCCEEDED, stderr
    return task, stdout.decode().splitlines()


def test_a_launcher_has_a_hostfile_and_reaches_the_other_host(client):
    script = """
        echo $SLOTWISE_ADDRESSES; cat $SLOTWISE_HOSTFILE
        $SLOTWISE_RSH -x ${SLOTWISE_HOSTS#*,} echo 'rank $SLOTWISE_RANK;' exit 3 || echo code $?
    """
    _, (addresses, *hosts, rank, code) = run(client, script, slots=3, request="span[ptile=2]")
    first, second = addresses.split(",")
    assert (hosts, rank, code) == ([first, first, second], "rank 1", "code 3")


def test_a_task_on_one_host_has_a_hostfile_and_no_master(client):
    script = "cat $SLOTWISE_HOSTFILE; echo ${MASTER_ADDR-none}"
    _, lines = run(client, script, slots=2, request="span[hosts=1]")
    assert lines == ["127.0.0.1", "127.0.0.1", "none"]


def test_every_rank_is_told_of_the_same_master_and_logs_labels_them(farm, client):
    script = 'test $MASTER_ADDR = "${SLOTWISE_ADDRESSES%,*}"; echo $PET_NODE_RANK $MASTER_PORT'
    task, lines = run(client, script, slots=2, request="span[ptile=1]", launch="all")
    port = int(lines[0].split()[1])
    shown = farm.cli("logs", task.id, "--label").stdout.splitlines()
    assert port and sorted(shown) == [f"0: 0 {port}", f"1: 1 {port}"]


def test_labels_keep_each_ranks_lines_whole():
    written = [(0, b"a\nb"), (1, b"x"), (0, b"c\n\nd"), (1, b"y\n")]
    pieces = labelled(Output("stdout", data, 1, rank) for rank, data in written)
    assert b"".join(piece.data for piece in pieces) == b"0: a\n0: bc\n0: \n1: xy\n0: d\n"
