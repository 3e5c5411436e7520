import pytest

from gpus import GpuJob, count_real_gpus


def pytest_generate_tests(metafunc):
    if metafunc.config.getoption("--gpu") and not GpuJob.real_gpus:
        GpuJob.real_gpus = count_real_gpus()
        if not GpuJob.real_gpus:
            pytest.exit("--gpu was given, and there is no GPU", returncode=1)
    if "gpu_job" in metafunc.fixturenames:
        sizes = sorted({2, GpuJob.real_gpus}) if GpuJob.real_gpus else [1, 2, 3]
        cases = [("auto", size) for size in sizes] + [("tcp", 2)]
        ids = [f"{backend}-{size}ranks" for backend, size in cases]
        metafunc.parametrize("gpu_job", cases, ids=ids, indirect=True)


@pytest.fixture
def gpu_job(request):
    """NCCL at several rank counts, and the way through host memory."""
    backend, size = request.param
    return GpuJob(size, backend)
