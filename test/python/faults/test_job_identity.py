"""Which job a process belongs to: ids that keep jobs apart, and launchers that we do not know."""

import os

import pytest

import rankwise as rw
from jobs import Job, Launched, context, eventually, raises


def step(number):
    """The variables of a Slurm step of two tasks."""
    names = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID")
    return dict(zip(names, ("7", str(number), "2", "0"), strict=True))


def assert_kept_apart(job, ours, theirs, words, before_stranger=lambda: None):
    """A stranger comes as rank 1 before the job's own, which then sums with rank 0."""
    refused = context.Event()

    def body(index):
        os.environ.update(ours if index < 2 else theirs)
        if index == 2:
            before_stranger()
            with raises(rw.RendezvousError, *words, "RANKWISE_JOB_ID", ranks=[1]):
                rw.init_process_group(rank=1)
            return refused.set()
        assert index == 0 or refused.wait(60)
        with rw.init_process_group() as group:
            return group.all_reduce(1)

    assert job.spawn(body, ranks=range(3)) == [2, 2, None]


@pytest.mark.parametrize("token", ["", "shared"])
@pytest.mark.parametrize(
    "name",
    ["RANKWISE_JOB_ID", "SLURM_JOB_ID", "TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE", "PBS_JOBID"],
)
def test_a_rank_of_another_job_is_refused_and_harms_nobody(name, token):
    job = Job(2, RANKWISE_TOKEN=token)
    assert_kept_apart(job, {name: "812"}, {name: "907"}, [f"{name}=812", f"{name}=907"])


@pytest.mark.parametrize(
    ("ours", "theirs", "words"),
    [
        (step(0), step(1), ["step 7.0", "step 7.1"]),
        (step(0), {}, ["step 7.0", "no job id"]),
        ({}, {"TORCHELASTIC_RUN_ID": "5"}, ["TORCHELASTIC_RUN_ID=5", "no job id"]),
        ({"RANKWISE_JOB_ID": "5"}, {}, ["RANKWISE_JOB_ID=5", "no job id"]),
    ],
)
def test_a_launch_of_all_the_ranks_takes_no_other(ours, theirs, words):
    assert_kept_apart(Job(2, RANKWISE_TOKEN="shared"), ours, theirs, words)


def test_a_store_that_no_rank_hosts_keeps_jobs_apart():
    job = Launched(2)

    def await_rank_0():
        eventually(lambda: rw._native.inspect(b"127.0.0.1", job.port, None, False, False))

    ids = [{"SLURM_JOB_ID": number} for number in ("812", "907")]
    assert_kept_apart(job, *ids, ["=812", "=907"], await_rank_0)


@pytest.mark.parametrize(
    "variables",
    [
        [{"SLURM_JOB_ID": job, "RANKWISE_JOB_ID": "ours"} for job in "12"],
        [{"SLURM_JOB_ID": "1"}, {}],
        [{**step(number), "SLURM_STEP_NUM_TASKS": "1"} for number in (0, 1)],
    ],
    ids=["one id in two allocations", "one rank over ssh", "a step for each rank"],
)
def test_ranks_that_were_started_apart_can_be_one_job(variables):
    def body(rank):
        os.environ.update(variables[rank])
        with rw.init_process_group() as group:
            return group.all_reduce(1)

    assert Job(2).spawn(body) == [2, 2]


@pytest.mark.parametrize("around", [{}, {**step(0), "SLURM_STEP_NUM_TASKS": "1"}])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PMI_SIZE", "8"),
        ("PALS_RANKID", "3"),
        ("FLUX_JOB_SIZE", " 2"),
        ("JSM_NAMESPACE_SIZE", "4"),
        ("PET_NNODES", "2"),
        ("PET_NNODES", "1:4"),
        ("SM_HOSTS", '["algo-1","algo-2"]'),
    ],
)
def test_an_unknown_launchers_rank_does_not_run_alone(monkeypatch, name, value, around):
    for variable in {**around, name: value}.items():
        monkeypatch.setenv(*variable)
    for call in (rw.init_process_group, rw.Group, rw.get_rank, rw.get_world_size):
        with raises(ValueError, f"{name}={value.strip()}", "RANK"):
            call()
    with rw.Group(world_size=1) as alone:
        assert alone.size == 1
    assert Job(2).run(lambda group: group.all_reduce(1)) == [2, 2]


def test_an_unknown_launcher_may_start_one_rank(monkeypatch):
    alone = {"PMI_SIZE": "1", "PMI_RANK": "0", "PET_NNODES": "1:1", "SM_HOSTS": '["algo-1"]'}
    for variable in alone.items():
        monkeypatch.setenv(*variable)
    with rw.Group() as group:
        assert (group.size, rw.get_world_size()) == (1, 1)
