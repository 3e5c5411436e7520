"""Drives CMake, which builds the library, the extension module and the benchmark binary."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).resolve().parent


def cmake(*arguments: object) -> None:
    if subprocess.run(["cmake", *map(str, arguments)], check=False).returncode != 0:
        raise CompileError("CMake failed; its message is above")


class CMakeBuild(build_ext):  # type: ignore[misc]
    def run(self) -> None:
        build = Path(self.build_temp).resolve()
        package = Path(self.get_ext_fullpath("rankwise._native")).resolve().parent
        # pip's build environment is new each time, so paths into an earlier one must not survive.
        (build / "CMakeCache.txt").unlink(missing_ok=True)
        python = ["-DRANKWISE_PYTHON=ON", f"-DPython_EXECUTABLE={sys.executable}"]
        python.append("-DCMAKE_INSTALL_LIBDIR=lib")
        extra = shlex.split(os.environ.get("CMAKE_ARGS", ""))
        cmake("-S", ROOT, "-B", build, "-G", "Ninja", *python, *extra)
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or len(os.sched_getaffinity(0))
        cmake("--build", build, "--parallel", jobs)
        for component in ("Unspecified", "python"):
            cmake("--install", build, "--component", component, "--prefix", package, "--strip")


setup(
    version=re.findall(r"project\(rankwise VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[
        0
    ],
    ext_modules=[Extension("rankwise._native", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
