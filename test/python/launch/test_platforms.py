"""Platforms that cannot run here. Each process gets the variables that its platform documents."""

import contextlib
import json
import sys

import pytest

from command_line import RANKWISE, environment, rankwise
from programs import ended, running

_REPORT = """
    import rankwise as rw
    before = [rw.get_rank(), rw.get_world_size(), rw.get_local_rank()]
    group = rw.init_process_group()
    RANK = group.rank
    assert before == [RANK, group.size, rw.get_local_rank()]
    assert rw.all_gather_object(str(HERE)) == [str(HERE)] * group.size
    note("seen", [group.backend, rw.get_local_rank()])
"""


def pals(rank, size, per_host, job):
    return {
        "PALS_APID": job,
        "PALS_RANKID": rank,
        "PALS_LOCAL_RANKID": rank % per_host,
        "PALS_LOCAL_SIZE": per_host,
        "PMIX_RANK": rank,
    }


def pals_with_cray_pmi(rank, size, per_host, job):
    return pals(rank, size, per_host, job) | {"PMI_RANK": rank, "PMI_SIZE": size}


def pals_with_pmix(rank, size, per_host, job):
    return pals(rank, size, per_host, job) | {"WORLD_SIZE": size}


def flux(rank, size, per_host, job):
    """Its instance was started by srun, with one task on each host."""
    return {
        "FLUX_JOB_ID": job,
        "FLUX_TASK_RANK": rank,
        "FLUX_JOB_SIZE": size,
        "FLUX_TASK_LOCAL_ID": rank % per_host,
        "FLUX_JOB_NNODES": size // per_host,
        "FLUX_URI": f"local:///tmp/flux-{rank // per_host}/local-0",
        "SLURM_STEP_ID": 0,
        "SLURM_PROCID": rank // per_host,
        "SLURM_STEP_NUM_TASKS": size // per_host,
    }


def jsrun(rank, size, per_host, job):
    return {
        "LSB_JOBID": 812,
        "PMIX_NAMESPACE": job,
        "JSM_NAMESPACE_RANK": rank,
        "JSM_NAMESPACE_SIZE": size,
        "JSM_NAMESPACE_LOCAL_RANK": rank % per_host,
        "JSM_NAMESPACE_LOCAL_SIZE": per_host,
    }


launchers = pytest.mark.parametrize("launcher", [pals_with_cray_pmi, pals_with_pmix, flux, jsrun])


def run_all(processes, code=0):
    """Each is a command with its variables."""
    with contextlib.ExitStack() as stack:
        started = []
        for command, variables in processes:
            given = environment(**{name: str(value) for name, value in variables.items()})
            started.append(stack.enter_context(running(command, env=given)))
        return ended(started, *[code] * len(started))


@launchers
def test_ranks_on_one_host_need_nothing_more(launcher, program):
    command = [sys.executable, program.write(_REPORT)]
    run_all((command, launcher(rank, 3, 3, program.directory)) for rank in range(3))
    assert program.notes("seen", 3) == [["shm", rank] for rank in range(3)]


@launchers
def test_ranks_on_two_hosts_need_only_the_masters_address(launcher, network, program):
    script = program.write(_REPORT)

    def ranks(**more):
        for rank in range(4):
            command = [*network.hosts[rank // 2].prefix(), sys.executable, script]
            yield command, launcher(rank, 4, 2, "job-7") | more

    for text in run_all(ranks(), code=1):
        assert "Set MASTER_ADDR to rank 0's host for every rank" in text
    run_all(ranks(MASTER_ADDR="node-a"))
    assert program.notes("seen", 4) == [["shm+tcp", 0], ["shm+tcp", 1]] * 2


def test_pals_without_a_size_asks_for_it(program):
    [text] = run_all([([sys.executable, program.write(_REPORT)], pals(0, 2, 1, "job"))], code=1)
    assert "Set WORLD_SIZE" in text


def sagemaker(node):
    hosts = ["node-a", "node-b"]
    return {"SM_HOSTS": json.dumps(hosts), "SM_CURRENT_HOST": hosts[node], "TRAINING_JOB_NAME": "j"}


def kubeflow(node):
    return {
        "PET_NNODES": 2,
        "PET_NPROC_PER_NODE": " 2 ",
        "PET_NODE_RANK": node,
        "PET_MASTER_ADDR": "node-a",
        "PET_MASTER_PORT": 29500,
    }


@pytest.mark.parametrize(
    ("platform", "start", "per_host"),
    [
        (sagemaker, [sys.executable], 1),
        (sagemaker, [*RANKWISE, "run", "-n", 2], 2),
        (kubeflow, [*RANKWISE, "run"], 2),
        (kubeflow, [*RANKWISE, "run", "-n", 3], 3),
    ],
)
def test_platforms_that_start_one_process_on_each_host(platform, start, per_host, network, program):
    script = program.write(_REPORT)
    hosts = enumerate(network.hosts)
    run_all(([*host.prefix(), *start, script], platform(node)) for node, host in hosts)
    expected = [["shm+tcp", rank % per_host] for rank in range(2 * per_host)]
    assert program.notes("seen", 2 * per_host) == expected


def test_a_host_that_sagemaker_does_not_list(program):
    variables = environment(**sagemaker(0) | {"SM_CURRENT_HOST": "algo-9"})
    assert "algo-9 is not one of" in rankwise("run", "-n", 1, "true", code=2, env=variables).stderr


def test_one_host_of_sagemaker_is_one_node_whatever_world_size_says():
    variables = environment(SM_HOSTS='["algo-1"]', SM_CURRENT_HOST="algo-1", WORLD_SIZE="8")
    assert rankwise("run", "-n", 1, "printenv", "WORLD_SIZE", env=variables).stdout == "1\n"


def test_torchruns_variables_are_checked_and_yield_to_flags():
    variables = environment(PET_NPROC_PER_NODE="many", PET_NNODES="2", PET_NODE_RANK="1")
    assert "PET_NPROC_PER_NODE=many: " in rankwise("run", "true", code=2, env=variables).stderr
    for alone in (["--nnodes", 1], ["--standalone"]):
        flags = ["-n", 1, *alone, "printenv", "WORLD_SIZE"]
        assert rankwise("run", *flags, env=variables).stdout == "1\n"
