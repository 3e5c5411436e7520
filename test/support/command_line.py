"""Runs the `rankwise` command as a user would, for the tests of the tools and examples."""

import os
import shlex
import signal
import subprocess
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import pytest

from processes import running

REPO = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("RANKWISE_BUILD_DIR", REPO / "build" / "release")).resolve()
RANKWISE = [sys.executable, "-m", "rankwise"]
PATIENCE = 120  # Seconds. Only a hang should reach it.

LAUNCH_VARIABLES = (
    *("RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "OMP_NUM_THREADS", "NODE_RANK", "GROUP_"),
    *("JOB_COMPLETION_INDEX", "MPI_LOCAL", "OMPI_", "PMI", "SLURM_", "TORCHELASTIC_"),
    *(
        "PET_",
        "SM_",
        "PALS_",
        "FLUX_",
        "JSM_",
        "AWS_BATCH_",
        "PBS_JOBID",
        "LSB_JOBID",
        "RANKWISE_JOB_ID",
    ),
)


def prepare_for_forking() -> None:
    """A conftest calls this before it imports NumPy or the package."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["XDG_CONFIG_HOME"] = str(
        BUILD / "config"
    )  # This keeps the key file out of the home.
    for name in [name for name in os.environ if name.startswith(LAUNCH_VARIABLES)]:
        del os.environ[name]
    os.environ["RANKWISE_BUILD_DIR"] = str(BUILD)  # It went with RANK, and xdist's workers need it.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    sys.path.insert(0, str(BUILD / "python"))
    pytest.register_assert_rewrite("checks", "jobs", "reference")


def environment(**extra: str) -> dict[str, str]:
    """Copies our variables except a launcher's. PYTHONPATH gains the build and this folder."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(LAUNCH_VARIABLES)}
    kept["RANKWISE_BUILD_DIR"] = str(BUILD)
    path = [BUILD / "python", REPO / "test" / "support"]
    path += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return {**kept, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, path)), **extra}


def compiled(source: str, directory: Path, language: str = "c++") -> Path:
    """A program in C++ or C that uses the built library."""
    program = directory / "program"
    standard = "-std=c99" if language == "c" else "-std=c++20"
    compiler = [*shlex.split(os.environ.get("CXX", "c++")), standard, f"-I{REPO / 'include'}"]
    libraries = [f"-L{BUILD}", f"-Wl,-rpath,{BUILD}", "-lrankwise"]
    command = [*compiler, "-x", language, "-", *libraries, "-o", str(program)]
    subprocess.run(command, input=source, text=True, check=True, timeout=PATIENCE)
    return program


def started(*arguments: object, **options: Any) -> AbstractContextManager["subprocess.Popen[str]"]:
    """Starts `rankwise ARGUMENTS`, and kills it on the way out."""
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    options = {**streams, "env": environment(), "text": True, **options}
    return running([*RANKWISE, *arguments], **options)


def rankwise(
    *arguments: object, code: int = 0, text_in: str = "", **options: Any
) -> "subprocess.CompletedProcess[str]":
    """Runs `rankwise ARGUMENTS`, which must exit with `code`."""
    with started(*arguments, **options) as process:
        stdout, stderr = process.communicate(text_in, timeout=PATIENCE)
    assert process.returncode == code, f"{stdout}{stderr}"
    return subprocess.CompletedProcess(process.args, code, stdout, stderr)
