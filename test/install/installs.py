"""What the tests of ./dev test-install do with an installed package."""

import os
import re
import shutil
import subprocess

from command_line import LAUNCH_VARIABLES, REPO

DIGITS = REPO / "examples" / "digits.py"
EXTENSION = REPO / "test" / "install" / "extension"
FRAMEWORKS = ["numpy", "ssl", "torch", "jax", "mpi4py.MPI"]

_USE_ALL = """
import importlib, sys
for name in sys.argv[1:]:
    importlib.import_module(name)
import jax.numpy, mpi4py.MPI, rankwise as rw, ssl, torch
ssl.create_default_context()
assert mpi4py.MPI.COMM_SELF.allreduce(1) == 1
for backend in rw_backends.split():
    with rw.Group(backend) as group:
        for x in (torch.ones(2), jax.numpy.ones(2)):
            assert float(group.all_reduce(x).sum()) == 4
"""

_SESSION = """
import rankwise as rw

def task():
    import torch.distributed as dist, torch
    dist.init_process_group("rankwise")
    dist.all_reduce(x := torch.ones(1))
    dist.destroy_process_group()
    return x.item()

with rw.Session.processes(2) as session:
    assert session.submit_sync(task) == [2, 2]
"""


def call(*command, cwd="/", **variables):
    """Returns the output of a command, which must succeed. It does not see the repository."""
    hidden = ("PYTHONPATH", "LD_LIBRARY_PATH", "CMAKE_INCLUDE_PATH", *LAUNCH_VARIABLES)
    kept = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    kept |= {"JAX_PLATFORMS": "cpu", "XDG_CONFIG_HOME": str(REPO / "build" / "config")}
    # MPI would otherwise open a port on every interface.
    kept |= {"OMPI_MCA_btl": "self", "OMPI_MCA_pml": "ob1", "UCX_TLS": "self,sm,tcp"}
    kept |= {"UCX_NET_DEVICES": "lo", "FI_PROVIDER": "shm"}
    result = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=kept | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=1800,
    )
    assert result.returncode == 0, result.stdout[-8000:]
    return result.stdout


def copy_of_sources(folder):
    for name in call("git", "ls-files", "-z", cwd=REPO).split("\0")[:-1]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPO / name, folder / name)
    return folder


def install_wheel(python, wheels, *more):
    pip = [python, "-m", "pip", "install", "-q"]
    call(*pip, "--force-reinstall", "--no-deps", "--no-index", "--find-links", wheels, "rankwise")
    call(*pip, "rankwise", *more)


def check_digits(*python, program=(DIGITS,), backends=("shm", "tcp"), **variables):
    """`python` is the command of the launcher's interpreter."""
    for backend in backends:
        command = [*python, "-m", "rankwise", "run", "-n", 4, *program]
        text = call(*command, RANKWISE_BACKEND=backend, **variables)
        assert "over 4 ranks" in text
        assert float(re.findall(r"Test accuracy: ([\d.]+)%", text)[0]) > 95


def check_import_orders(python, backends="shm tcp"):
    """rankwise comes first, last, and straight after each of the others."""
    orders = [["rankwise", *FRAMEWORKS], ["rankwise", *FRAMEWORKS[::-1]], [*FRAMEWORKS, "rankwise"]]
    orders += [[first, "rankwise", *FRAMEWORKS] for first in FRAMEWORKS[1:]]
    program = _USE_ALL.replace("rw_backends", repr(backends))
    for order in orders:
        call(python, "-m", "rankwise", "run", "-n", 2, python, "-c", program, *order)
    call(python, "-c", _SESSION)


def check_cpp(python, folder, *prefix, **variables):
    """Builds an extension with CMake, and a program with pkg-config. `prefix` starts commands."""

    def run(*command, **more):
        return call(*prefix, *command, cwd=folder, **variables, **more)

    def config(flag):
        return call(python, "-m", "rankwise", "config", flag).strip()

    found = [f"-Drankwise_DIR={config('--cmake-dir')}", f"-DPython_EXECUTABLE={python}"]
    run("cmake", "-S", EXTENSION, "-B", "extension", "-GNinja", *found)
    run("cmake", "--build", "extension")
    launcher = [python, "-m", "rankwise", "run", "-n", 3]
    assert (
        run(*launcher, EXTENSION / "use.py", PYTHONPATH=folder / "extension").count("shared") == 3
    )

    build = '${CXX-c++} -std=c++20 "$0" $(pkg-config --cflags --libs rankwise) -o trainer'
    trainer = REPO / "examples" / "trainer.cpp"
    run("sh", "-c", build, trainer, PKG_CONFIG_PATH=config("--pkg-config-dir"))
    assert "over 3 ranks" in run(*launcher, "./trainer")
