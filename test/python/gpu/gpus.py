"""Jobs whose ranks have GPUs: the doubles from test/double, or with `pytest --gpu` real ones."""

import contextlib
import ctypes
import importlib
import os
import subprocess
import sys

import pytest

from command_line import BUILD
from jobs import Job

DOUBLES = BUILD / "double"

_COUNT = """
import ctypes
cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
assert cuda.cuInit(0) == cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
print(count.value)
"""


def count_real_gpus():
    """In another process, because CUDA does not survive the forks that follow."""
    result = subprocess.run([sys.executable, "-c", _COUNT], capture_output=True, text=True)
    return int(result.stdout) if result.returncode == 0 else 0


class GpuJob(Job):
    real_gpus = 0
    """Set by --gpu."""

    shares_a_gpu = False
    """Whether all ranks use the first GPU, and NCCL would see that."""

    def enter(self, rank):
        super().enter(rank)
        local_rank = 0 if self.shares_a_gpu else rank
        os.environ["LOCAL_RANK"] = str(local_rank)
        if not self.real_gpus:
            ctypes.CDLL(DOUBLES / "libnccl.so.2")  # The library takes the copy that is loaded.
            sys.modules["cupy"] = importlib.import_module("cupy_double")
        elif self.size > self.real_gpus and not self.shares_a_gpu:
            # NCCL lets ranks share a GPU only if it takes them for different hosts.
            os.environ["NCCL_HOSTID"] = f"rank-{rank}"
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        cupy().cuda.Device(device_of(local_rank)).use()


class SharingJob(GpuJob):
    shares_a_gpu = True


def device_of(rank):
    return rank % (GpuJob.real_gpus or 4)


def cupy():
    return importlib.import_module("cupy")


def up(values):
    return cupy().asarray(values)


def inject(what, code):
    """The double's next `what` gives that error."""
    ctypes.CDLL("libcuda.so.1").double_inject(what.encode(), code)


@contextlib.contextmanager
def driver():
    """The CUDA driver, with this rank's GPU current."""
    cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    device = device_of(int(os.environ["LOCAL_RANK"]))
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device) == 0
    assert cuda.cuCtxPushCurrent_v2(context) == 0
    yield cuda
    assert cuda.cuCtxPopCurrent_v2(ctypes.byref(context)) == 0


def load_a_new_kernel():
    """CUDA loads a kernel at its first launch, and for that it waits for all the GPU's work."""
    if GpuJob.real_gpus:
        cupy().RawKernel('extern "C" __global__ void fresh() {}', "fresh")((1,), (1,), ())
    else:
        with driver() as cuda:
            cuda.double_load_module()


@contextlib.contextmanager
def held_up():
    """The current stream stands still until the end of the block."""
    libc, semaphore = ctypes.CDLL(None), ctypes.c_void_p()
    assert (
        libc.posix_memalign(ctypes.byref(semaphore), 64, 64) == libc.sem_init(semaphore, 0, 0) == 0
    )
    stream = ctypes.c_void_p(cupy().cuda.get_current_stream().ptr)
    with driver() as cuda:
        assert cuda.cuLaunchHostFunc(stream, libc.sem_wait, semaphore) == 0
    try:
        yield
    finally:
        libc.sem_post(semaphore)


only_doubles = pytest.mark.skipif(
    "config.getoption('--gpu')", reason="it needs the doubles, and real GPUs were asked for"
)
only_real = pytest.mark.skipif(
    "not config.getoption('--gpu')", reason="it needs a real GPU: ./dev test-gpu"
)
