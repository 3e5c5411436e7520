"""Our Gloo beside torch's own copy of it."""

import importlib.util
import os
import shlex
import subprocess
from pathlib import Path

import pytest

from command_line import BUILD, PATIENCE, REPO, rankwise
from jobs import Job


@pytest.mark.parametrize(
    "visibility", [pytest.param("RTLD_LOCAL", marks=pytest.mark.slow), "RTLD_GLOBAL"]
)
@pytest.mark.parametrize("first", ["torch", "rankwise"])
def test_torchs_gloo_works_beside_it(first, visibility, tmp_path):
    source = f"""
        def start_torch():
            import ctypes, torch, torch.distributed as dist
            ctypes.CDLL(torch.__path__[0] + "/lib/libtorch_cpu.so", os.{visibility})
            place = dict(rank=rw.get_rank(), world_size=2)
            dist.init_process_group("gloo", init_method="file://{tmp_path}/store", **place)

        starts = [start_torch, rw.init_process_group]
        for start in starts if {first == "torch"} else reversed(starts):
            start()
        import torch, torch.distributed as dist
        x = torch.ones(100_000)
        for _ in range(3):
            dist.all_reduce(x)
            rw.split(0).all_reduce(x)
        print(x.unique().item())
        dist.destroy_process_group()
    """
    results = Job(2, "gloo", GLOO_SOCKET_IFNAME="lo").scripts(source)
    assert [(code, stdout) for code, stdout, _ in results] == [(0, "64.0\n")] * 2, results


_TRAINER = """
#include <ATen/ops/ones.h>
#include <rankwise/rankwise.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

int main(int, char** argv) {
  const auto ours = rankwise::init_process_group({.backend = "gloo"});
  auto options = c10d::ProcessGroupGloo::Options::create();
  options->devices = {c10d::ProcessGroupGloo::createDeviceForInterface("lo")};
  const auto store = c10::make_intrusive<c10d::FileStore>(argv[1], 2);
  const auto theirs = c10::make_intrusive<c10d::ProcessGroupGloo>(store, ours.rank(), 2, options);
  std::vector<at::Tensor> grads = {at::ones({100000})};
  theirs->allreduce(grads)->wait();
  ours.all_reduce({grads[0].data_ptr<float>(), 100000});
  return grads[0].min().item<float>() == 4 && grads[0].max().item<float>() == 4 ? 0 : 1;
}
"""


@pytest.mark.builds
def test_a_cpp_trainer_may_link_libtorch(tmp_path):
    torch = Path(importlib.util.find_spec("torch").origin).parent
    program = tmp_path / "trainer"
    compiler = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++20", "-DUSE_C10D_GLOO"]
    includes = [f"-I{REPO / 'include'}", f"-I{torch / 'include'}"]
    paths = [flag for d in (BUILD, torch / "lib") for flag in (f"-L{d}", f"-Wl,-rpath,{d}")]
    libraries = ["-ltorch_cpu", "-lc10", "-lrankwise"]
    command = [*compiler, *includes, "-x", "c++", "-", *paths, *libraries, "-o", program]
    subprocess.run(command, input=_TRAINER, text=True, check=True, timeout=3 * PATIENCE)
    rankwise("run", "-n", 2, program, tmp_path / "store")
