"""Loading NCCL and CUDA, choosing the GPU, and the benchmark."""

import importlib.util
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import rankwise as rw
from command_line import BUILD, REPO, environment, rankwise
from gpus import DOUBLES, GpuJob, cupy, device_of, inject, only_doubles, up
from jobs import Job, eventually, raises
from manual import examples


@pytest.mark.parametrize("source", examples("python", on_gpus=True))
def test_the_manual(source):
    def body(_):
        exec(source, {})
        rw.destroy_process_group()

    assert "assert " in source
    GpuJob(max(3, GpuJob.real_gpus)).spawn(body)


def test_a_cpu_job_loads_neither_library():
    def body(group):
        group.all_reduce(np.ones(3))
        maps = Path("/proc/self/maps").read_text()
        return group.device, "libnccl" in maps, "libcuda" in maps

    assert Job(2).run(body) == [("cpu", False, False)] * 2


@pytest.mark.parametrize("options", [{"backend": "nccl"}, {"device": "cuda"}], ids=str)
def test_without_a_gpu_the_real_nccl_loads_and_the_error_says_what_is_missing(options):
    [wheel] = importlib.util.find_spec("nvidia.nccl").submodule_search_locations

    def body(_):
        with raises(rw.RendezvousError, "cannot use NCCL: NCCL 2.", wheel, "NVIDIA driver"):
            rw.init_process_group(**options)

    Job(2, CUDA_VISIBLE_DEVICES="").spawn(body)


@only_doubles
@pytest.mark.parametrize(
    ("what", "code", "text"),
    [("cuInit", 100, "finds no GPU"), ("version", 22_606, "2.26.6"), ("", 0, "no cuda:9")],
)
def test_one_rank_that_cannot_use_nccl_is_named(what, code, text):
    def body(rank):
        if rank == 1:
            inject(what, code)
        with raises(rw.RendezvousError, text, ranks=[1]):
            rw.init_process_group(device=9 * rank)

    GpuJob(2).spawn(body)


@pytest.mark.builds
def test_a_build_without_the_headers_says_so():
    folder = BUILD.parent / "without-gpu"  # Beside the main build, so that ccache has most of it.
    flags = ["-DRANKWISE_NCCL_INCLUDE=OFF", "-DRANKWISE_GLOO=OFF", "-DRANKWISE_WERROR=ON"]
    configure = ["cmake", "-S", REPO, "-B", folder, "-GNinja", *flags]
    insisting = subprocess.run([*configure, "-DRANKWISE_NCCL=ON"], capture_output=True, text=True)
    assert "libnccl-dev" in insisting.stderr
    subprocess.run([*configure, "-DRANKWISE_NCCL=AUTO"], check=True)
    subprocess.run(["cmake", "--build", folder, "--target", "rankwise-bench"], check=True)
    env = environment(RANKWISE_BACKEND="nccl")
    result = subprocess.run([folder / "rankwise-bench"], env=env, capture_output=True, text=True)
    assert "built without GPU support" in result.stderr


def test_device_connects_at_once_so_that_any_pair_may_start():
    def body(rank):
        with rw.init_process_group(device=f" CUDA:{device_of(rank)} ") as group:
            assert (group.backend, group.device) == ("nccl", f"cuda:{device_of(rank)}")
            x = up(np.full(2, rank))
            if rank < 2:
                (group.send, group.recv)[rank](x, 1 - rank)
            return x.get()[0]

    assert GpuJob(3).spawn(body) == [0, 0, 2]


def test_ranks_that_disagree_about_device_do_not_meet():
    def body(rank):
        with raises(rw.RendezvousError, "nccl", "auto"):
            rw.init_process_group(device="cuda" if rank else None)

    Job(2).spawn(body)


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", "cuda:x", "", "mps"])
def test_a_bad_device(device):
    with raises(ValueError, f'device="{device}"', "cuda:0"):
        rw.Group(device=device)


@only_doubles
def test_buffers_on_another_device_are_refused():
    def body(rank):
        with cupy().cuda.Device(2):
            x = up(np.ones(2))
        with rw.Group() as group, raises(ValueError, "on cuda:2", "GPU is cuda:0"):
            group.all_reduce(x)
        with rw.Group(device="cpu") as group, raises(ValueError, 'device="cpu"'):
            group.all_reduce(x)
        with raises(ValueError, "needs a GPU"):
            rw.Group("nccl", device="cpu")
        with rw.Group(device=2) as group:
            assert group.all_gather(x).device.id == 2

    GpuJob(1).spawn(body)


@only_doubles
def test_any_producer_of_dlpack_works_in_place():
    class Foreign:
        def __init__(self, x):
            self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    def body(group):
        x = up(np.ones(2))
        group.all_reduce(Foreign(x))
        assert x.get().tolist() == [2, 2]
        with raises(TypeError, "cannot make a new Foreign", "out"):
            group.all_gather(Foreign(x))

    GpuJob(2).run(body)


@only_doubles
def test_closing_leaves_no_thread_or_descriptor():
    def body(_):
        def cycle():
            with rw.Group(device="cuda") as group:
                assert group.split(0).all_reduce(up(np.ones(1)), async_op=True).wait().get() == 2

        def usage():
            return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]

        cycle()
        before = usage()
        for _ in range(5):
            cycle()
        eventually(lambda: all(np.less_equal(usage(), before)))

    GpuJob(2).spawn(body)


@only_doubles
def test_a_forked_child_is_refused_and_exit_is_quiet():
    source = f"""
        import ctypes, warnings
        warnings.filterwarnings("ignore", ".* use of fork")  # Python 3.12 gives it for any thread.
        sys.path[:0] = {[str(Path(__file__).parent)]}
        ctypes.CDLL({str(DOUBLES / "libnccl.so.2")!r})
        import cupy_double as cupy
        sys.modules["cupy"] = cupy
        group = rw.init_process_group(device="cuda")
        cupy.cuda.Device(group.rank).use()
        x = cupy.asarray(np.ones(2))
        group.all_reduce(x).get()
        if os.fork() == 0:
            try:
                group.all_reduce(x)
            except rw.Error as error:
                print("fork" in str(error), flush=True)
            os._exit(0)
        os.wait()
        group.all_reduce(x)
        """
    assert Job(2).scripts(source) == [(0, "True\n", "")] * 2


@only_doubles
def test_the_benchmark_verifies_all_three_libraries(tmp_path):
    """Its times on the doubles mean nothing."""
    flags = ["-C", "all", "-d", "int16,bfloat16", "-b", 64, "-e", 64, "-n", 2, "--batches", 1]
    env = environment(LD_LIBRARY_PATH=str(DOUBLES))
    text = rankwise("bench", "--gpu", *flags, "--json", tmp_path / "rows", env=env).stdout
    rows = json.loads((tmp_path / "rows").read_text())
    assert str(DOUBLES) in text
    assert len({row["collective"] for row in rows}) == 10
    assert all(row["wrong"] == 0 and row["nccl_us"] > 0 for row in rows)
