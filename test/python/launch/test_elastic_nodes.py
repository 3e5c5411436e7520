"""`rankwise run --nnodes MIN:MAX`, with a network namespace for each node."""

import contextlib
import json
import os
import random
import select
import shutil
import signal

import pytest

from command_line import PATIENCE, RANKWISE, environment
from hosts import Network, may_make_hosts
from ports import reserved_port
from programs import ended, running
from training import Training

TOKEN = "ab" * 32


class Cluster:
    def __init__(self, stack, tmp_path):
        self._stack = stack
        self.hosts = dict(zip("abc", stack.enter_context(Network(3)).hosts, strict=True))
        self.config = tmp_path / "config"

    def start(self, host, nodes, *arguments, ranks=1, master="node-a", **variables):
        flags = ["--nnodes", nodes] * bool(nodes) + ["--master-addr", master, "-n", ranks]
        variables = {"XDG_CONFIG_HOME": str(self.config), **variables}
        variables.setdefault("RANKWISE_HEARTBEAT_TIMEOUT", "4")
        command = [*self.hosts[host].prefix(), *RANKWISE, "run", *flags, *arguments]
        return self._stack.enter_context(running(command, env=environment(**variables)))


@pytest.fixture
def cluster(tmp_path):
    if not may_make_hosts():
        pytest.skip("needs root, to make namespaces")
    with contextlib.ExitStack() as stack:
        yield Cluster(stack, tmp_path)


def await_output(launcher, words):
    """What it reads is missing from the text that ended() returns."""
    seen = ""
    while words not in seen:
        assert select.select([launcher.stdout], [], [], PATIENCE)[0], seen
        more = os.read(launcher.stdout.fileno(), 4096)
        assert more, seen
        seen += more.decode()


def test_each_node_is_killed_and_started_again_node_0_first(cluster, program):
    training = Training(program)
    a, b = (cluster.start(host, "", training.script, PET_NNODES="1:2") for host in "ab")
    first = training.members(2)
    assert [first[rank]["NODE_RANK"] for rank in (0, 1)] == ["0", "1"]
    assert not any("RANKWISE_JOIN" in member for member in first.values())

    a.kill()
    assert training.members(1)[1]["pid"] == first[1]["pid"]
    a = cluster.start("a", "1:2", training.script)
    late = training.members(2)[2]
    assert late["RANKWISE_JOIN"] == "1" and late["RANKWISE_TOKEN"] == first[0]["RANKWISE_TOKEN"]
    assert training.steps_of(late)[0] >= first[0]["step"]

    with running([*cluster.hosts["b"].prefix(), *RANKWISE, "status", "--json", b.pid]) as status:
        assert len(json.loads(ended([status], 0)[0])) == 1  # The launchers' own job is not shown.

    b.kill()
    assert list(training.members(1)) == [2]
    c = cluster.start("c", "1:2", training.script)
    training.members(2)
    training.finish()
    text, _ = ended([a, c], 0, 0)
    assert "node-b, with rank 1, has lost its launcher; the job goes on without it" in text
    assert "node-c joins the job, with rank 3" in text
    assert not list(cluster.config.glob("rankwise/job-*"))


def test_a_new_machine_at_the_masters_address_is_told_of_the_job(cluster, program):
    training = Training(program)
    flags = "1:3", "--respawn", 1, training.script
    a, b = (cluster.start(host, *flags, RANKWISE_TOKEN=TOKEN) for host in "ab")
    training.members(2)
    a.kill()
    training.members(1)
    shutil.rmtree(cluster.config)
    a = cluster.start("a", "1:3", "--node-rank", 0, *flags[1:], RANKWISE_TOKEN=TOKEN)
    c = cluster.start("c", *flags, master="node-b", RANKWISE_TOKEN=TOKEN)
    members = training.members(3)
    assert sorted(members) == [1, 2, 3]
    training.kill(members[1])
    assert training.members(3)[1]["RANKWISE_JOIN"] == "1"
    training.finish()
    ended([a, b, c], 0, 0, 0)


def test_node_0_leaves_on_sigterm_without_a_lost_step_and_a_spare_takes_its_place(cluster, program):
    training = Training(
        program,
        before="""
        loader = subprocess.Popen(["sleep", "300"])
        def during_step():
            time.sleep(0.2)
            assert loader.poll() is None
        """,
    )
    a, b = (cluster.start(host, "1:2", training.script) for host in "ab")
    first = training.members(2)
    c = cluster.start("c", "1:2", training.script)
    await_output(c, "waits as a spare")
    a.terminate()
    assert "Traceback" not in ended([a], 143)[0]
    assert sorted(training.members(2)) == [1, 2]
    training.finish()
    assert "got SIGTERM; the job goes on without it" in ended([b, c], 0, 0)[0]
    steps = training.steps_of(first[1])
    assert steps == list(range(1, len(steps) + 1))


@pytest.mark.slow
def test_nodes_that_still_wait_end_well_with_the_job(cluster, program):
    script = program.write("""
        import rankwise as rw
        note("started")
        rw.init_process_group()
        await_file("stop")
    """)
    a = cluster.start("a", "1:2", script)
    program.notes("started", 1)
    b = cluster.start("b", "1:2", script)
    program.notes("started", 2)
    c = cluster.start("c", "1:2", script)
    await_output(c, "waits as a spare")
    program.touch("stop")
    assert "failed" not in ended([a, b, c], 0, 0, 0)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "codes", "words"),
    [
        (signal.SIGKILL, [-9, 1], "--nnodes needs 2 nodes, and the job has 1"),
        (signal.SIGTERM, [143, 143], "node-a got SIGTERM"),
    ],
)
def test_the_job_ends_below_min(cluster, program, number, codes, words):
    training = Training(program)
    launchers = [cluster.start(host, "2:3", training.script) for host in "ab"]
    training.members(2)
    launchers[0].send_signal(number)
    assert words in ended(launchers, *codes)[1]


@pytest.mark.slow
def test_below_min_a_restart_waits_for_nodes_and_needs_no_elastic_program(cluster, program):
    script = program.write("""
        import rankwise as rw
        rw.init_process_group()
        restarts = os.environ["RANKWISE_RESTART_COUNT"]
        note(f"sum{restarts}", [rw.all_reduce(1), os.uname().nodename])
        while restarts == "0":
            rw.barrier()
            time.sleep(0.02)
    """)
    flags = "2:3", "--max-restarts", 1, script
    a, b = (cluster.start(host, *flags) for host in "ab")
    program.notes("sum0", 2)
    a.kill()
    await_output(b, "waiting for more nodes")
    ended([b, cluster.start("a", *flags, ranks=2)], 0, 0)
    assert program.notes("sum1", 3) == [[3, "node-b"], [3, "node-a"], [3, "node-a"]]


@pytest.mark.slow
def test_a_failure_of_the_program_is_named_rather_than_an_earlier_loss(cluster, program):
    before = "def during_step(): time.sleep(0.02); (HERE / 'fail').exists() and {}[7]"
    training = Training(program, before)
    a, b = (cluster.start(host, "1:2", training.script) for host in "ab")
    training.members(2)
    b.kill()
    await_output(a, "the job goes on without it")
    program.touch("fail")
    assert "KeyError: 7" in ended([a], 1)[0].partition("the job failed: rank 0")[2]


@pytest.mark.slow
def test_node_0_on_the_small_side_of_a_partition_starts_no_second_job(cluster, program):
    training = Training(program)
    a, b, c = (cluster.start(host, "1:3", training.script) for host in "abc")
    training.members(3)
    cluster.hosts["a"].cut_off()
    assert "the job failed: this node is cut off from the job" in ended([a], 1)[0]
    assert sorted(training.members(2)) == [1, 2]
    again = cluster.start("a", "1:3", "--join-timeout", 1, training.script)
    assert "starts no second one. If it is not, delete" in ended([again], 1)[0]

    cluster.hosts["a"].run("nft", "delete table inet partition")
    again = cluster.start("a", "1:3", training.script)
    assert sorted(training.members(3)) == [1, 2, 3]
    training.finish()
    ended([again, b, c], 0, 0, 0)


@pytest.mark.slow
def test_the_majority_of_the_ranks_goes_on_even_with_a_minority_of_the_nodes(cluster, program):
    training = Training(program)
    a = cluster.start("a", "1:3", training.script, ranks=3)
    b, c = (cluster.start(host, "1:3", training.script) for host in "bc")
    training.members(5)
    cluster.hosts["a"].cut_off()
    ended([b, c], 1, 1)
    assert sorted(training.members(3)) == [0, 1, 2]
    training.finish()
    assert "cut off" in ended([a], 0)[0]


@pytest.mark.slow
def test_node_0_starts_no_second_job_after_its_ranks_were_outvoted(cluster, program):
    training = Training(program)
    a, b = (cluster.start(host, "1:3", training.script) for host in "ab")
    c = cluster.start("c", "1:3", training.script, ranks=3)
    training.members(5)
    cluster.hosts["c"].cut_off()
    ended([a, b], 1, 1)
    again = cluster.start("a", "1:3", "--join-timeout", 1, training.script)
    assert "may still be running on 10.77.0.3" in ended([again], 1)[0]
    training.members(3)
    training.finish()
    ended([c], 0)


@pytest.mark.slow
def test_node_0_finds_a_job_that_has_moved_to_hosts_it_never_knew(cluster, program):
    training = Training(program)
    a, b = (cluster.start(host, "1:2", training.script) for host in "ab")
    training.members(2)
    a.kill()
    training.members(1)
    c = cluster.start("c", "1:2", training.script, master="node-b")
    training.members(2)
    b.terminate()
    ended([b], 143)
    cluster.hosts["b"].cut_off()
    a = cluster.start("a", "1:2", training.script)
    assert sorted(training.members(2)) == [2, 3]
    training.finish()
    ended([a, c], 0, 0)


@pytest.mark.slow
def test_after_all_launchers_were_killed_the_same_command_starts_a_new_job(cluster, program):
    training = Training(program)
    launchers = [cluster.start(host, "1:2", training.script) for host in "ab"]
    old = training.members(2)
    for launcher in launchers:
        launcher.kill()
    training.await_end(*old.values())
    a = cluster.start("a", "1:2", training.script)
    assert training.members(1)[0]["RANKWISE_TOKEN"] != old[0]["RANKWISE_TOKEN"]
    training.finish()
    ended([a], 0)


@pytest.mark.slow
def test_a_node_that_does_not_fit_is_refused_and_the_job_goes_on(cluster, program):
    training = Training(program)
    a = cluster.start("a", "1:2", training.script)
    training.members(1)
    strangers = [
        cluster.start("b", "1:3", training.script),
        cluster.start("b", "1:2", "true"),
        cluster.start("a", "1:2", "true"),
        cluster.start("c", "1:2", "--join-timeout", 3, training.script, RANKWISE_TOKEN=TOKEN),
    ]
    texts = ended(strangers, 2, 1, 1, 1)
    assert "--nnodes is 1:2 in the running job, and 1:3 on node-b" in texts[0]
    assert all("another PROGRAM" in text for text in texts[1:3]) and "token" in texts[3]
    training.finish()
    assert ended([a], 0) == [""]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_one_job_outlasts_any_order_of_losses(cluster, program, seed):
    def start(host, master):
        return cluster.start(host, "1:3", "--respawn", 99, training.script, ranks=2, master=master)

    training, choices = Training(program), random.Random(seed)
    launchers = {host: start(host, "node-a") for host in "abc"}
    token = training.members(6)[0]["RANKWISE_TOKEN"]
    for _ in range(5):
        for member in choices.sample(list(training.members(6).values()), choices.randint(0, 3)):
            training.kill(member)
        training.members(6)
        living, *victims = choices.sample("abc", choices.randint(2, 3))
        number, code = choices.choice([(signal.SIGKILL, -9), (signal.SIGTERM, 143)])
        for host in victims:
            launchers[host].send_signal(number)
        ended([launchers[host] for host in victims], *[code] * len(victims))
        training.members(6 - 2 * len(victims))
        for host in victims:
            launchers[host] = start(host, "node-a" if host == "a" else f"node-{living}")
        assert {member["RANKWISE_TOKEN"] for member in training.members(6).values()} == {token}
    training.finish()
    ended(list(launchers.values()), 0, 0, 0)


def test_missing_nodes_and_a_missing_job_are_named(cluster):
    few = cluster.start("a", "2:3", "--join-timeout", 0.2, "true")
    lonely = cluster.start("b", "2:3", "--join-timeout", 0.2, "true", master="node-c")
    texts = ended([few, lonely], 1, 1)
    assert "too few nodes came in 0.2 s: --nnodes needs 2 nodes, and the job has 1" in texts[0]
    assert "cannot join the job" in texts[1]


def test_launchers_on_one_host_form_one_job_in_the_order_of_their_node_ranks(program):
    script = program.write("""
        import rankwise as rw
        rw.init_process_group()
        note("seen", [rw.all_reduce(1), os.environ["ASKED"], os.environ["GROUP_WORLD_SIZE"]])
    """)
    flags = ["--nnodes=3:4", "--master-addr=127.0.0.1", "--master-port", reserved_port(), "-n", 1]
    with contextlib.ExitStack() as stack:
        launchers = []
        for node in "021":
            command = [*RANKWISE, "run", *flags, "--node-rank", node, script]
            launchers.append(stack.enter_context(running(command, env=environment(ASKED=node))))
        assert ended(launchers, 0, 0, 0) == [""] * 3
    assert program.notes("seen", 3) == [[3, node, "3"] for node in "012"]
