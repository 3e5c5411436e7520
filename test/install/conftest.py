import platform
import sys
import sysconfig

import pytest

import conda_forge
from command_line import REPO
from installs import call
from wheels import VERSIONS


@pytest.fixture(scope="session")
def wheels():
    """The folder dist, with all the wheels, which are built unless no source is newer."""
    dist = REPO / "dist"
    built = list(dist.glob(f"rankwise-*manylinux*{platform.machine()}.whl"))
    folders = ["CMakeLists.txt", "benchmarks", "bindings", "cmake", "csrc", "include", "release"]
    sources = call("git", "ls-files", "-z", *folders, cwd=REPO).split("\0")[:-1]
    changed = max((REPO / name).stat().st_mtime for name in sources)
    fresh = [wheel for wheel in built if wheel.stat().st_mtime > changed]
    if len(fresh) < 2 * len(VERSIONS):
        call(REPO / "dev", "wheel")
    return dist


@pytest.fixture(scope="session")
def frameworks_of_conda():
    """A Python with conda-forge's frameworks. Tests replace the rankwise in it."""
    packages = ["python=3.12", "pytorch-cpu", "jax", "jaxlib=*=cpu*", "mpi4py", "openmpi"]
    prefix = conda_forge.environment("frameworks", *packages, "scikit-learn", "cloudpickle")
    return prefix / "bin" / "python"


@pytest.fixture(scope="session")
def frameworks_of_pypi(tmp_path_factory):
    """The same with those of this interpreter. PyPI's mpi4py takes an MPI from elsewhere."""
    folder = tmp_path_factory.mktemp("pypi")
    call(sys.executable, "-m", "venv", "--without-pip", folder)
    [packages] = folder.glob("lib/python*/site-packages")
    (packages / "frameworks.pth").write_text(sysconfig.get_path("purelib"))
    call(
        sys.executable,
        "-m",
        "pip",
        "--python",
        folder / "bin" / "python",
        "install",
        "-q",
        "openmpi",
    )
    return folder / "bin" / "python"


@pytest.fixture(scope="session")
def gpu_headers():
    site = f"{sysconfig.get_path('purelib')}/nvidia"
    return f"{site}/cu13/include:{site}/nccl/include"
