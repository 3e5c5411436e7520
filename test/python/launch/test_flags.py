"""The command line of `rankwise run`, and what it gives the ranks."""

import json
import os
import shlex
import socket
import sys

import pytest

from command_line import environment, rankwise
from rankwise._launch import cpus


@pytest.mark.parametrize(
    "start",
    [["program.py"], ["--", "program.py"], ["-m", "program"], [sys.executable, "program.py"]],
)
def test_arguments_pass_untouched(program, start):
    program.write('note("argv", [sys.executable, *sys.argv[1:]])')
    words = [
        "--",
        "-n",
        "5",
        "--help",
        "--version",
        "--gr",
        "-m",
        "",
        "a b",
        "$HOME;*",
        "--a_b=c_d",
        "-4,2",
        "--",
    ]
    rankwise("run", "-n", 2, *start, *words, cwd=program.directory)
    assert program.notes("argv", 2) == [[sys.executable, *words]] * 2


def test_program_on_path():
    assert sorted(rankwise("run", "-n", 3, "printenv", "RANK").stdout.split()) == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ([], 2, "COMMAND"),
        (["walk"], 2, "invalid choice"),
        (["run", "true"], 2, "required: -n"),
        (["run", "-n", "2"], 2, "give a PROGRAM"),
        (["run", "-n", "0", "true"], 2, "whole number from 1"),
        (["run", "-n", "-1", "true"], 2, "whole number from 1"),
        (["run", "-n", "two", "true"], 2, "not 'two'"),
        (["run", "-n", "2", "--grace", "nan", "true"], 2, "number of seconds"),
        (["run", "-n", "2", "--wrong", "true"], 2, "unrecognized arguments: --wrong"),
        (["run", "-n", "2", "--rdzv_backend", "c10d", "true"], 2, "give --master-addr"),
        (["run", "-n", "2", "--nnodes", "1:4", "true"], 2, "give --master-addr"),
        (["run", "-n", "2", "--nnodes", "4:1", "true"], 2, "MIN cannot be more than MAX"),
        (["run", "-n", "2", "--nnodes", "0:2", "true"], 2, "from 1 to"),
        (["run", "-n2", "--nnodes=1:2", "--master-addr=a", "--mesh=2", "true"], 2, "a fixed num"),
        (["run", "-n2", "--nnodes=1:2", "--launcher=slurm", "true"], 2, "cannot do --nnodes MIN"),
        (
            ["run", "-n2", "--nnodes=2", "--node-rank=0", "--master-addr=a,b", "true"],
            2,
            "only with",
        ),
        (["run", "-n2", "--respawn=1", "--launcher=slurm", "true"], 2, "cannot do --respawn"),
        (["run", "-n2", "--respawn=1", "--mesh=a=2", "--drive=a", "true"], 2, "be respawned"),
        (["run", "-n", "2", "--nnodes", "2", "true"], 2, "its --node-rank, 0 to 1"),
        (["run", "-n", "2", "--nnodes", "2", "--node-rank", "1", "true"], 2, "give --master-addr"),
        (["run", "-n", "2", "--node-rank", "1", "true"], 2, "the last is 0"),
        (["run", "-n", "2", "--master-addr", "a:1", "true"], 2, "with no port"),
        (["run", "-n", "2", "--master-port", "65536", "true"], 2, "0 to 65535"),
        (["run", "-n", "2", "--show-ranks", "3-1", "true"], 2, "such as 0,4-7"),
        (["run", "-n", "2", "--log-dir", "plain", "true"], 1, "--log-dir: cannot write plain/"),
        (["run", "-n", "2", "--mesh", "2,-4", "true"], 2, 'dp=4" needs 8 ranks, and there are 2'),
        (["run", "-n", "2", "--launcher", "slurm", "--grace", "1", "true"], 2, "cannot do --grace"),
        (["run", "-n", "2", "--mesh", "\udcff=2", "true"], 2, "--mesh"),
        (
            ["run", "-n", "2", "--launcher", "mpirun", "--dry-run", "echo", ":"],
            2,
            "another program",
        ),
        (["run", "-n", "2", "absent.py"], 127, "'absent.py': no such file"),
        (["run", "-n", "2", "./absent"], 127, "'./absent': no such file"),
        (["run", "-n", "2", "./plain"], 126, "not executable"),
        (["run", "-n", "2", "./"], 126, "directory"),
        (["run", "-n", "2", "headless"], 127, "./headless"),
        (["run", "-n", "2", "./headless"], 126, "no #! line"),
        (["run", "-n", "2", "./orphan"], 127, "interpreter is missing"),
    ],
)
def test_bad_command_line(tmp_path, arguments, code, message):
    (tmp_path / "plain").write_text("#!/bin/sh\n")
    for name, text in {"headless": "true\n", "orphan": "#!/absent/shell\n"}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    stderr = rankwise(*arguments, code=code, cwd=tmp_path).stderr
    assert message in stderr
    assert "Traceback" not in stderr


@pytest.mark.parametrize(
    "flags",
    [
        ["--nproc-per-node", "2", "--nnodes", "1", "--node-rank", "0", "--standalone"],
        ["--nproc_per_node=2", "--nnodes=1:1", "--node_rank=0", "--master_addr= localhost "],
        ["--ranks", " 2", "--launcher", "Local", "--max_restarts", "0", "--master_port", "0"],
    ],
)
def test_spellings(flags):
    assert rankwise("run", *flags, "printenv", "WORLD_SIZE").stdout == "2\n2\n"


@pytest.mark.parametrize(
    ("name", "value"),
    [("AWS_BATCH_JOB_NUM_NODES", "2"), ("PET_NNODES", "1:4"), ("SM_HOSTS", '["a","b"]')],
)
def test_a_node_of_several_does_not_run_alone_unless_told_to(name, value):
    variables = environment(**{name: value})
    assert f"{name}={value}" in rankwise("run", "-n", 2, "true", code=2, env=variables).stderr
    program = [
        sys.executable,
        "-c",
        "import rankwise; assert rankwise.init_process_group().size == 2",
    ]
    rankwise("run", "-n", 2, "--nnodes", 1, *program, env=variables)


def test_a_rank_for_each_cpu():
    sizes = rankwise("run", "-n", "CPU", "printenv", "WORLD_SIZE").stdout.split()
    assert sizes == [str(cpus.usable())] * cpus.usable()


def test_the_master_port_is_the_given_one_and_must_be_free():
    with socket.create_server(("127.0.0.1", 0)) as other:
        flags = ["run", "-n", 1, "--master-port", port := other.getsockname()[1]]
        assert "already in use" in rankwise(*flags, "true", code=1).stderr
    assert rankwise(*flags, "printenv", "MASTER_PORT").stdout == f"{port}\n"


@pytest.mark.parametrize("mesh", ["-3,2", "-3, +2", "DP = 3, pp=-1"])
def test_the_mesh_reaches_the_program(program, mesh):
    script = program.write("""
        import rankwise as rw
        rw.init_process_group()
        note("place", rw.Mesh().coords)
    """)
    rankwise("run", "-n", 6, "--mesh", mesh, script)
    assert program.notes("place", 6) == [{"dp": dp, "pp": pp} for dp in range(3) for pp in range(2)]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--mesh 2", ["RANKWISE_MESH=pp=2,dp=1"]),
        ("--launcher torchrun --max-restarts 3", ["--nproc-per-node=2", "--max-restarts=3"]),
        (
            "--launcher torchrun --nnodes 2 --node-rank 1 --master-addr head",
            ["--nnodes=2", "--node-rank=1", "--master-addr=head", "--master-port=29500"],
        ),
        ("--launcher slurm --nnodes 3 --prefix", ["srun", "--nodes=3", "--ntasks=6", "--label"]),
        (
            "--launcher mpirun --nnodes 2 --master-addr head --master-port 7",
            ["mpirun", "4", "ppr:2:node", "MASTER_ADDR=head", "MASTER_PORT", "RANKWISE_TOKEN"],
        ),
    ],
)
def test_dry_run_prints_the_command_and_no_secret(program, flags, expected):
    script = program.write('note("ran")')
    variables = environment(RANKWISE_TOKEN="hush", PATH=str(program.directory))
    arguments = ["run", "-n", 2, "--dry-run", *flags.split(), script, "a b"]
    stdout = rankwise(*arguments, env=variables).stdout
    assert shlex.split(stdout)[-2:] == [str(script), "a b"]
    assert set(expected) <= set(shlex.split(stdout))
    assert "hush" not in stdout
    assert not list(program.directory.glob("ran.*"))


def test_a_missing_tool_is_named(tmp_path):
    arguments = ["run", "-n", 2, "--launcher", "slurm", sys.executable]
    result = rankwise(*arguments, code=127, env=environment(PATH=str(tmp_path)))
    assert "srun is not on PATH" in result.stderr


def test_bind_keeps_within_the_allowed_cpus():
    def masks(allowed, *flags):
        report = "import os; print(sorted(os.sched_getaffinity(0)))"
        arguments = ["run", "-n", 2, *flags, sys.executable, "-c", report]
        stdout = rankwise(*arguments, preexec_fn=lambda: os.sched_setaffinity(0, allowed)).stdout
        return sorted(map(json.loads, stdout.splitlines()))

    two = sorted(os.sched_getaffinity(0))[-2:]
    assert masks(two) == [two, two]
    assert masks(two, "--bind") == [two[:1], two[-1:]]
    assert masks(two[-1:], "--bind") == [two[-1:]] * 2


def test_help_prints_the_rules_of_a_command():
    assert "**Replacements.**" in rankwise("help", "run").stdout
    assert "commands:" in rankwise("help").stdout
    assert "invalid choice" in rankwise("help", "walk", code=2).stderr


def test_a_reader_that_has_gone_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    assert rankwise("help", "run", stdout=writer, code=141).stderr == ""
    os.close(writer)


def test_several_nodes_need_a_known_port():
    flags = ["--nnodes", 2, "--node-rank", 0, "--master-addr", "127.0.0.1", "--master-port", 0]
    assert "could not learn it" in rankwise("run", *flags, "-n", 1, "true", code=2).stderr
