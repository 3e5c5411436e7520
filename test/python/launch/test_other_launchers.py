"""Programs under the real torchrun, mpirun, mpiexec and srun, in network namespaces."""

import contextlib
import os
import random
import re
import subprocess
import sys

import pytest

import conda_forge
import mpi_install
import rankwise as rw
import slurm
from command_line import BUILD, PATIENCE, RANKWISE, REPO, environment
from programs import Program, ended, running

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
INTEL = pytest.param("intel", marks=pytest.mark.slow)
TRAINER = BUILD / "examples" / "rankwise-trainer"

_REPORT = """
    import rankwise as rw
    before = [rw.get_rank(), rw.get_world_size(), rw.get_local_rank()]
    for _ in range(2):
        rw.destroy_process_group()
        group = rw.init_process_group()
        RANK = group.rank
        folders = rw.all_gather_object(str(HERE))
    assert before == [group.rank, group.size, rw.get_local_rank()]
    assert folders == [str(HERE)] * group.size
    assert "torch" not in sys.modules and "libmpi" not in open("/proc/self/maps").read()
    note("seen", [group.backend, rw.get_local_rank()])
"""
ONE_HOST = [["shm", 0], ["shm", 1]]
TWO_HOSTS = [["shm+tcp", 0], ["shm+tcp", 1]] * 2


def finish(*command, code=0, **options):
    with running(command, **options) as process:
        return ended([process], code)[0]


def fenced(body):
    return re.search(
        rf"^```{body}\n(.*?)^```", (REPO / "docs" / "clusters.md").read_text(), re.M | re.S
    )[1]


@pytest.fixture(scope="module")
def cluster(network):
    with slurm.Cluster(network.hosts) as started:
        yield started


def mpi_on(host, name):
    """The start of a command that has that MPI on PATH, and the MPI."""
    mpi = mpi_install.set_up(name, BUILD.parent / "peers")
    variables = ["OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1"]
    return [*host.prefix(), "env", *variables], mpi


@pytest.fixture(params=["torchrun", "openmpi", "mpich", "slurm", INTEL])
def tool(request, network):
    """The launcher's name in the doctor's words, and the start of a command for two ranks."""
    host = network.hosts[0]
    if request.param == "torchrun":
        flags = ["--standalone", "--nproc-per-node=2", "--no-python"]
        return "torchrun", [*host.prefix(), *TORCHRUN, *flags]
    if request.param == "slurm":
        return "Slurm", [
            *request.getfixturevalue("cluster").prefix(),
            "srun",
            "-n2",
            "-w",
            "node-a",
        ]
    if request.param == "intel":
        programs = conda_forge.environment("intel-mpi", "impi_rt") / "bin"
        where = ["-launcher", "fork", "-hosts", "127.0.0.1"]
        return "Intel MPI", [*host.prefix(), programs / "mpiexec.hydra", "-n", 2, *where]
    prefix, mpi = mpi_on(host, request.param)
    return mpi_install.TITLES[request.param], [*prefix, *mpi.launcher(2)]


def test_two_python_jobs_at_once_keep_apart(tool, tmp_path):
    # Rank 0 of one job and rank 1 of the other come first.
    cross = """
        import rankwise as rw
        RANK = rw.get_rank()
        note("here")
        for name in ("../0/here.0", "../0/here.1", "../1/here.0", "../1/here.1"):
            await_file(name)
        time.sleep(0.5 * (RANK == int(HERE.name)))
    """
    with contextlib.ExitStack() as stack:
        programs, jobs = [Program(tmp_path / name) for name in "01"], []
        for program in programs:
            program.directory.mkdir()
            command = [*tool[1], sys.executable, program.write(cross, _REPORT)]
            jobs.append(stack.enter_context(running(command)))
        ended(jobs, 0, 0)
    assert [program.notes("seen", 2) for program in programs] == [ONE_HOST] * 2


def test_cpp_behind_a_wrapper_and_then_the_doctor(tool):
    text = finish(*tool[1], "sh", "-c", '"$0" && "$@"', TRAINER, *RANKWISE, "doctor")
    assert text.count("over 2 ranks") == 1
    assert re.search(rf"launcher +{tool[0]}: rank 0 of 2", text)
    assert "All 2 ranks reach each other, over shm." in text


@pytest.mark.parametrize("rendezvous", ["static", pytest.param("c10d", marks=pytest.mark.slow)])
def test_torchrun_on_two_nodes_and_after_a_restart(network, program, rendezvous):
    crash = """
        if not (HERE / "crashed.0").exists():
            import rankwise as rw
            rw.init_process_group()
            rw.barrier()
            if RANK == 0:
                note("crashed")
            os._exit(1)
    """
    script = program.write(crash, _REPORT)
    with contextlib.ExitStack() as stack:
        agents = []
        for node, host in enumerate(network.hosts):
            flags = ["--nnodes=2", "--nproc-per-node=2", "--max-restarts=3"]
            if rendezvous == "static":
                flags += [f"--node-rank={node}", "--master-addr=node-a", "--master-port=29600"]
            else:
                flags += ["--rdzv-backend=c10d", "--rdzv-endpoint=node-a:29601", "--rdzv-id=7"]
            agents.append(stack.enter_context(running([*host.prefix(), *TORCHRUN, *flags, script])))
        ended(agents, 0, 0)
    assert program.notes("seen", 4) == TWO_HOSTS


@pytest.mark.slow
def test_torch_distributed_beside_ours(network, program):
    script = program.write("""
        import rankwise as rw, torch, torch.distributed as dist
        rw.init_process_group()
        dist.init_process_group("gloo")
        dist.all_reduce(x := torch.tensor([RANK + 1]))
        note("sum", rw.all_reduce(x).item())
        dist.destroy_process_group()
    """)
    for launcher in ("local", "torchrun"):
        finish(
            *network.hosts[0].prefix(), *RANKWISE, "run", "-n", 2, "--launcher", launcher, script
        )
        assert program.notes("sum", 2) == [6, 6]
        (program.directory / "sum.0").unlink()


def test_srun_on_two_nodes(cluster, program):
    finish(
        *cluster.prefix(),
        "srun",
        "-N2",
        "--ntasks-per-node=2",
        sys.executable,
        program.write(_REPORT),
    )
    assert program.notes("seen", 4) == TWO_HOSTS


def test_srun_on_a_terminal(cluster, program):
    """Only the first task's shell gets the command. A program is run by all the tasks."""
    script = program.write(_REPORT)

    def on_terminal(command, typed):
        keyboard, terminal = os.openpty()
        start = [*cluster.prefix(), "srun", "-n2", "-w", "node-a", "--pty", *command]
        try:
            os.write(keyboard, typed.encode())
            with running(start, stdin=terminal, stdout=terminal) as job:
                assert job.wait(PATIENCE) == 0
        finally:
            os.close(keyboard)
            os.close(terminal)
        assert program.notes("seen", 2) == ONE_HOST
        (program.directory / "seen.0").unlink()

    run, log = f"{sys.executable} {script}", program.directory / "log"
    on_terminal(["bash", "--norc"], f"{run} 2>{log}; srun --overlap -n2 {run} </dev/null; exit\n")
    assert "ValueError: this is the shell of `srun --pty`" in log.read_text()
    on_terminal([sys.executable, script], "")


def test_mpirun_on_two_nodes_needs_the_master(network, program, cluster):
    # In an allocation, the helpers on other nodes are started by srun.
    for name in mpi_install.TITLES:
        prefix, mpi = mpi_on(network.hosts[0], name)
        start = [*prefix, *cluster.prefix(), "salloc", "-N2", "--ntasks-per-node=2", mpi.mpiexec]
        with running([*start, sys.executable, program.write(_REPORT)]) as job:
            assert "Set MASTER_ADDR to rank 0's host" in job.communicate(timeout=PATIENCE)[0]
        variables = environment(MASTER_ADDR="node-a", MASTER_PORT="29602")
        finish(*start, sys.executable, program.write(_REPORT), env=variables)
        assert program.notes("seen", 4) == TWO_HOSTS
        (program.directory / "seen.0").unlink()


_MESH = """
    note("mesh", rw.Mesh().shape)
    # A new token is made only if it stays on this host.
    assert len(os.environ.get("RANKWISE_TOKEN", "")) == (64 if rw.get_backend() == "shm" else 0)
"""


def test_handing_over_to_srun(cluster, program):
    flags = ["--launcher", "slurm", "--nnodes", 2, "-n", 2, "--mesh", "2,-2", "--prefix"]
    script = program.write(_REPORT, _MESH, 'print("hello")')
    text = finish(*cluster.prefix(), *RANKWISE, "run", *flags, script, env=environment(RANK="9"))
    assert "3: hello" in text
    assert program.notes("seen", 4) == TWO_HOSTS
    assert program.notes("mesh", 4) == [{"dp": 2, "pp": 2}] * 4


@pytest.mark.parametrize("name", mpi_install.TITLES)
def test_handing_over_to_mpirun(network, program, name):
    prefix, mpi = mpi_on(network.hosts[0], name)
    (program.directory / "mpirun").write_text(f'#!/bin/sh\nexec {mpi.mpiexec} "$@"\n')
    (program.directory / "mpirun").chmod(0o755)
    variables = environment(PATH=f"{program.directory}:{os.environ['PATH']}")
    flags = ["--launcher", "mpirun", "-n", 3, "--mesh", "3", "--bind", "--prefix"]
    finish(*prefix, *RANKWISE, "run", *flags, program.write(_REPORT, _MESH), env=variables)
    assert program.notes("mesh", 3) == [{"dp": 1, "pp": 3}] * 3


def test_the_manuals_batch_script(cluster, program):
    program.write(_REPORT).rename(program.directory / "train.py")
    (program.directory / "job.sh").write_text(fenced("bash"))
    (program.directory / "rankwise").write_text(f'#!/bin/sh\nexec {" ".join(RANKWISE)} "$@"\n')
    (program.directory / "rankwise").chmod(0o755)
    submit = 'cd "$0" && PATH=$PWD:$PATH sbatch --wait --output=log job.sh || ! cat log'
    finish(*cluster.prefix(), "sh", "-c", submit, program.directory)
    assert program.notes("seen", 8) == [["shm+tcp", rank % 4] for rank in range(8)]


def test_a_batch_script_without_srun_is_one_rank(cluster, tmp_path):
    command = ["sbatch", "--wait", "-n2", f"--output={tmp_path}/log", f"--wrap={TRAINER}"]
    finish(*cluster.prefix(), *command)
    assert "over 1 rank" in (tmp_path / "log").read_text()


def test_the_manuals_indexed_job_without_kubernetes(network, program):
    """Each host runs the container's command with the variable that Kubernetes would set."""
    [words] = re.findall(r"command: \[rankwise, (.*)\]", fenced("yaml"))
    arguments = words.replace("train-0.train", "node-a").split(", ")
    arguments[-1] = program.write(_REPORT)
    with contextlib.ExitStack() as stack:
        pods = []
        for index, host in enumerate(network.hosts):
            variables = environment(JOB_COMPLETION_INDEX=str(index), RANKWISE_TOKEN="secret")
            command = [*host.prefix(), *RANKWISE, *arguments]
            pods.append(stack.enter_context(running(command, env=variables)))
        ended(pods, 0, 0)
    assert program.notes("seen", 8) == [["shm+tcp", rank % 4] for rank in range(8)]


def test_node_lists_begin_where_slurm_says(cluster, monkeypatch):
    step = {"SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    for name, value in step.items():
        monkeypatch.setenv(name, value)
    rng = random.Random(5)

    def bracket():
        starts = [(rng.randrange(120), rng.randrange(1, 5)) for _ in range(rng.randrange(1, 4))]
        runs = [f"{n:0{w}}-{n + 2:0{w}}" if n % 2 else f"{n:0{w}}" for n, w in starts]
        return f"[{','.join(runs)}]"

    for _ in range(25):
        names = [f"r{bracket()}-n{bracket()}", f"gpu-{bracket()}", "login1", f"a1b{bracket()}"]
        text = ",".join(rng.sample(names, 3))
        hosts = subprocess.check_output([*cluster.prefix(), "scontrol", "show", "hostnames", text])
        monkeypatch.setenv("SLURM_STEP_NODELIST", text)
        assert rw.get_master_addr() == hosts.decode().split()[0], text
