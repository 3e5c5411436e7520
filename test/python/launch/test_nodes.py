"""`rankwise run --nnodes`, with a network namespace for each node."""

import contextlib
import signal

import pytest

from command_line import RANKWISE, environment
from hosts import Network
from programs import SLEEP_WITH_CHILD, all_in_state, ended, running, wait_until

_JOIN = """
    import rankwise as rw
    group = rw.init_process_group()
"""


@pytest.fixture
def start(network):
    """Starts a node's launcher."""
    with contextlib.ExitStack() as stack:

        def launcher(node, *arguments, ranks=2, on=None, **variables):
            flags = ["--nnodes", 2, "--node-rank", node, "--master-addr", "node-a", "-n", ranks]
            command = [*(on or network.hosts[node]).prefix(), *RANKWISE, "run", *flags, *arguments]
            return stack.enter_context(running(command, env=environment(**variables)))

        yield launcher


def test_nodes_of_different_sizes_form_one_job(start, program):
    script = program.write(
        _JOIN,
        """
        names = "LOCAL_RANK NODE_RANK LOCAL_WORLD_SIZE WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE"
        note("seen", [int(os.environ[name]) for name in names.split()])
        port = os.environ["MASTER_PORT"]
        note("result", [rw.all_reduce(RANK), group.backend, rw.Mesh().shape, port])
    """,
    )
    flags = ["--master_port=29777", "--mesh", "dp=-1", script]
    assert ended([start(1, *flags, ranks=1), start(0, *flags)], 0, 0) == ["", ""]
    assert program.notes("seen", 3) == [[0, 0, 2, 3, 0, 2], [1, 0, 2, 3, 0, 2], [0, 1, 1, 3, 1, 2]]
    assert program.notes("result", 3) == [[3, "shm+tcp", {"dp": 3}, "29777"]] * 3


def test_a_script_with_torch_distributed_alone(start, program):
    script = program.write("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(x := torch.tensor([RANK + 1]))
        note("sum", x.item())
        dist.destroy_process_group()
    """)
    ended([start(node, script, ranks=1) for node in (0, 1)], 0, 0)
    assert program.notes("sum", 2) == [3, 3]


@pytest.mark.parametrize("culprit", [0, 3])
def test_a_failure_on_one_node_ends_the_other(start, program, culprit):
    script = program.write(f"""
        note("pids", [os.getpid(), subprocess.Popen(["sleep", "300"]).pid])
        await_file("go" if RANK == {culprit} else "never")
        raise KeyError("shard")
    """)
    launchers = [start(node, script) for node in (0, 1)]
    pids = program.pids(4)
    program.touch("go")
    who = f"rank {culprit} (node-{'ab'[culprit // 2]}, pid {pids[2 * culprit]})"
    for text in ended(launchers, 1, 1):
        assert text.endswith(f"failed: {who} exited with code 1\nrankwise:   KeyError: 'shard'\n")
    assert all_in_state(pids, "Z")


def test_no_daemon_outlives_a_job_that_fails_on_another_node(start, program):
    script = program.write("""
        note("pids", [subprocess.Popen(["sleep", "300"], start_new_session=True).pid])
        time.sleep(RANK)
        sys.exit(RANK)
    """)
    ended([start(node, script, ranks=1) for node in (0, 1)], 1, 1)
    wait_until(lambda: all_in_state(program.pids(2), "Z"), seconds=20)


@pytest.mark.parametrize("node", [0, 1])
def test_a_killed_launcher_ends_the_job(start, program, node):
    launchers = [start(each, program.write(SLEEP_WITH_CHILD)) for each in (0, 1)]
    pids = program.pids(4)
    launchers.pop(node).kill()
    [text] = ended(launchers, 1)
    ranks = f"ranks {2 * node}-{2 * node + 1}"
    assert f"the job failed: node {node} (node-{'ab'[node]}), with {ranks}, has lost its" in text
    wait_until(lambda: all_in_state(pids, "Z"))


def test_both_sides_of_a_partition_end(start, program):
    with Network(2) as own:
        script = program.write(SLEEP_WITH_CHILD)
        variables = {"RANKWISE_HEARTBEAT_TIMEOUT": "2"}
        launchers = [start(node, script, on=own.hosts[node], **variables) for node in (0, 1)]
        pids = program.pids(4)
        own.hosts[1].cut_off()
        first, second = ended(launchers, 1, 1)
    assert "failed: node 1 (node-b)" in first
    assert "failed: node 0 (node-a)" in second
    assert all_in_state(pids, "Z")


@pytest.mark.parametrize("node", [0, 1])
def test_a_signal_to_one_launcher_reaches_every_rank(start, program, node):
    script = program.write("""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        note("ready")
        note("got", signal.sigwait([signal.SIGINT]))
    """)
    launchers = [start(each, "--max-restarts", 1, script) for each in (0, 1)]
    program.notes("ready", 4)
    launchers[node].send_signal(signal.SIGINT)
    assert f"node {node} (node-{'ab'[node]}) got SIGINT" in ended(launchers, 130, 130)[1 - node]
    assert program.notes("got", 4) == [signal.SIGINT] * 4


def test_all_nodes_restart_even_one_that_had_finished(start, program):
    script = program.write(
        _JOIN,
        """
        count = int(os.environ["RANKWISE_RESTART_COUNT"])
        note(f"sum{count}", rw.all_reduce(1))
        rw.destroy_process_group()
        if (RANK, count) in [(1, 0), (0, 1)]:
            time.sleep(0.5)
            sys.exit(4)
    """,
    )
    launchers = [start(node, "--max-restarts", 2, script, ranks=1) for node in (0, 1)]
    for text in ended(launchers, 0, 0):
        assert "restart 2 of 2" in text
    assert program.notes("sum2", 2) == [2, 2]


@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, -9), (signal.SIGTERM, 143)])
def test_survivors_go_on_without_a_node(start, program, number, code):
    script = program.write(
        _JOIN,
        """
        rw.barrier()
        note("ready")
        if RANK == 2:
            time.sleep(300)
        note("left", rw.shrink().global_ranks)
    """,
    )
    launchers = [start(node, "--min-ranks", 2, script, ranks=2 - node) for node in (0, 1)]
    program.notes("ready", 3)
    launchers[1].send_signal(number)
    assert "; the job goes on without it" in ended(launchers, 0, code)[0]
    assert program.notes("left", 2) == [[0, 1]] * 2


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ([], ["--nnodes", 3], ["--nnodes is", "2 on node 0 (node-a)", "3 on node 1 (node-b)"]),
        (["--max-restarts", 1], [], ["--max-restarts is"]),
        (["--nnodes", 3], ["--nnodes", 3, "--node-rank", 2, "--mesh", "6"], ["--mesh is"]),
        (["--mesh", "dp=2"], ["--mesh", "DP = 2"], ["needs 2 ranks, and there are 4"]),
    ],
)
def test_a_mistake_is_named_on_every_node(start, first, second, words):
    for text in ended([start(0, *first, "true"), start(1, *second, "true")], 2, 2):
        assert all(word in text for word in words), text


def test_two_launchers_with_one_node_rank(start):
    for text in ended([start(node, "--nnodes", 3, "true") for node in (0, 1, 1)], 2, 2, 2):
        assert "two nodes have --node-rank 1, on node-b and node-b" in text


@pytest.mark.parametrize(
    ("node", "words"),
    [(0, "node 1 did not join within 0.5 s"), (1, "could not reach the store at node-a:29500")],
)
def test_a_node_that_never_comes_is_named(start, node, words):
    assert words in ended([start(node, "--join-timeout", 0.5, "true")], 1)[0]


@pytest.mark.parametrize(
    ("variable", "words", "shared"),
    [
        ("RANKWISE_TOKEN", "token", {}),
        ("SLURM_JOB_ID", "job 1", {}),
        ("SLURM_JOB_ID", "job 1", {"RANKWISE_TOKEN": "ours"}),
        ("SLURM_STEP_ID", "slurm_step_id=1", {"SLURM_JOB_ID": "7", "SLURM_STEP_NUM_TASKS": "2"}),
        ("RANKWISE_JOB_ID", "rankwise_job_id=1", {"RANKWISE_TOKEN": "ours"}),
    ],
)
def test_a_stranger_is_refused_and_the_job_goes_on(start, variable, words, shared):
    flags = ["--master-port", 29778, "true"]
    ours, theirs = ({**shared, variable: value} for value in "12")
    head = start(0, *flags, **ours)
    assert words in ended([start(1, *flags, **theirs)], 1)[0].lower()
    ended([head, start(1, *flags, **ours)], 0, 0)


def test_without_an_id_the_command_tells_jobs_apart(start):
    head = start(0, "true", "--rate=1")
    assert "other arguments" in ended([start(1, "true", "--rate=2")], 1)[0]
    ended([head, start(1, "/bin/true", "--rate=1")], 0, 0)


def test_one_id_joins_different_commands_and_allocations(start, program):
    script = program.write(_JOIN, 'note("sum", rw.all_reduce(int(sys.argv[1])))')
    launchers = [
        start(node, script, node + 1, ranks=1, RANKWISE_JOB_ID="ours", SLURM_JOB_ID=str(node))
        for node in (0, 1)
    ]
    ended(launchers, 0, 0)
    assert program.notes("sum", 2) == [3, 3]


@pytest.mark.parametrize("culprit", [0, 3])
def test_a_rank_that_exits_before_it_joins_is_named_on_every_node(start, program, culprit):
    script = program.write(f"if RANK == {culprit}: sys.exit(0)\n", _JOIN)
    for text in ended([start(node, script) for node in (0, 1)], 1, 1):
        assert f"PeerLostError: rank {culprit} (node-{'ab'[culprit // 2]}, pid " in text
