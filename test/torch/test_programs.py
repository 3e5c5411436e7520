"""Whole programs that name only the backend, under each launcher, and the examples."""

import re
import subprocess
import sys

import pytest
import torch

from command_line import PATIENCE, RANKWISE, REPO, environment
from jobs import Job

EXAMPLES = REPO / "examples"

_PROGRAM = """
import os, sys, torch, torch.distributed as dist

def main(rank=-1):
    assert "rankwise" not in sys.modules
    dist.init_process_group("rankwise", rank=rank, world_size=2 if rank >= 0 else -1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.tensor([2.0 * dist.get_rank()])).backward()
    os.write(1, b"gradient %g\\n" % model.module.weight.grad)
    if os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0" and "crash" in sys.argv:
        dist.barrier()
        os._exit(1)

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2) if "spawn" in sys.argv else main()
"""


def start(host, *command, **variables):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = ["timeout", 2 * PATIENCE, *host.prefix(), *command]
    return subprocess.Popen(list(map(str, command)), env=environment(**variables), **streams)


def finish(process):
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stdout + stderr
    return stdout, stderr


@pytest.fixture
def script(tmp_path):
    (tmp_path / "train.py").write_text(_PROGRAM)
    return tmp_path / "train.py"


def test_mp_spawn(hosts, script):
    address = {"MASTER_ADDR": "localhost", "MASTER_PORT": "29500"}
    stdout, stderr = finish(start(hosts[0], sys.executable, script, "spawn", **address))
    assert stdout == "gradient 1\n" * 2
    assert [line for line in stderr.splitlines() if "[c10d]" not in line] == []


@pytest.mark.slow
def test_torchrun_after_a_restart(hosts, script):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--max-restarts=1"]
    stdout, _ = finish(start(hosts[0], *torchrun, "--nproc-per-node=2", script, "crash"))
    assert stdout == "gradient 1\n" * 4


@pytest.mark.slow
def test_rankwise_run_on_two_nodes(hosts, script):
    # As on Debian, the first host's own name means loopback there.
    hosts[0].know({"node-a": "127.0.1.1", "node-b": hosts[1].address})
    flags = ["run", "-n", 1, "--nnodes", 2, "--master-addr", "node-a", script]
    nodes = [start(host, *RANKWISE, *flags, NODE_RANK=str(n)) for n, host in enumerate(hosts)]
    assert [finish(node)[0] for node in nodes] == ["gradient 1\n"] * 2


def test_exit_with_calls_in_flight_is_quiet(tmp_path):
    source = f"""
        import torch, torch.distributed as dist
        rank = int(os.environ["RANK"])
        dist.init_process_group("rankwise", "file://{tmp_path}/store", rank=rank, world_size=2)
        for group in (dist.new_group(), dist.group.WORLD):
            work = dist.all_reduce(torch.ones(9), group=group, async_op=True)
            work.get_future().then(lambda _: [torch.ones(99, 99).sum() for _ in range(3000)])
        dist.irecv(torch.ones(1), 1 - rank).get_future()
        if rank == 0:
            dist.all_reduce(torch.ones(9), async_op=True).get_future()
    """
    assert Job(2).scripts(source) == [(0, "", "")] * 2


def test_the_manuals_examples(hosts, tmp_path):
    page = (REPO / "docs" / "pytorch.md").read_text()
    source = "".join(re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    (tmp_path / "example.py").write_text(source)
    assert "assert " in source
    finish(start(hosts[0], *RANKWISE, "run", "-n", 2, tmp_path / "example.py"))


@pytest.mark.slow
def test_the_ddp_example_matches_one_process(hosts, tmp_path):
    for ranks in (1, 2):
        example = [EXAMPLES / "torch_ddp.py", "--save", tmp_path / str(ranks)]
        stdout, _ = finish(start(hosts[0], *RANKWISE, "run", "-n", ranks, *example))
        assert float(re.findall(r"accuracy: ([\d.]+)", stdout)[0]) > 95
    weights = (torch.load(tmp_path / name) for name in "12")
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_the_ddp_example_with_fsdp(hosts):
    example = [EXAMPLES / "torch_ddp.py", "--fsdp"]
    stdout, _ = finish(start(hosts[0], *RANKWISE, "run", "-n", 2, *example))
    assert float(re.findall(r"accuracy: ([\d.]+)", stdout)[0]) > 95


@pytest.fixture(scope="module")
def gpt2():
    # In another process, because the download starts threads.
    fetch = [sys.executable, "-c", "import torch_backend; print(torch_backend.fetch_gpt2())"]
    return subprocess.check_output(
        fetch, cwd=REPO / "benchmarks/compare", env=environment(), text=True
    ).strip()


@pytest.mark.slow
def test_the_gpt2_example_generates_the_tokens_of_one_process(hosts, gpt2):
    example = [EXAMPLES / "torch_gpt2.py", "--model", gpt2, "--tokens", 24, "--check"]
    stdout, _ = finish(start(hosts[0], *RANKWISE, "run", "-n", 2, *example, HF_HUB_OFFLINE="1"))
    assert "All 24 tokens are those of one process." in stdout
    assert len(set(stdout.split("Speed")[0].split())) > 15


GREEDY = """
import sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
for prompt in sys.argv[2:]:
    tokens = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=16)
    print(tokenizer.decode(tokens[0]))
"""


@pytest.mark.slow
def test_the_session_example_streams_the_text_of_transformers(gpt2):
    def output(*command, **options):
        command = [sys.executable, *map(str, command)]
        return subprocess.check_output(command, env=environment(), text=True, **options)

    prompts = ["The best thing about the sea is", "In Zürich, the café"]
    example = [EXAMPLES / "sharded_gpt2.py", "--model", gpt2, "--tokens", 16, "-n", 3]
    served = output(*example, input="\r\n\n".join(prompts))
    assert served == output("-c", GREEDY, gpt2, *prompts) and len(served.split()) > 25


@pytest.mark.slow
@pytest.mark.parametrize(("suite", "every", "least"), [("backend", 1, 88), ("rpc", 12, 30)])
def test_torchs_own_suites(hosts, suite, every, least):
    command = [sys.executable, REPO / "test/torch/suite.py", "--suite", suite, "--every", every]
    options = {"env": environment(), "capture_output": True, "text": True}
    result = subprocess.run(list(map(str, [*hosts[0].prefix(), *command])), **options)
    assert result.returncode == 0, result.stdout + result.stderr
    assert int(re.findall(r"^rankwise as gloo: (\d+) passed", result.stdout, re.M)[0]) >= least
