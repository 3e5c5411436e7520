"""Builds the folder that `./dev test-gpu` runs from on a machine without a network or a compiler.

It has the tests and the benchmarks as they lie in the repository, and in `prebuilt` all that they
need apart from Python, NumPy and the GPU frameworks.
"""

import argparse
import shutil
import subprocess
from pathlib import Path

import comparison
import mpi_install
import wheels

SOURCES = ["README.md", "dev", "pyproject.toml", "benchmarks/compare", "docs", "test"]


def build(python: str, wheel: Path, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    prebuilt = folder / "prebuilt"
    prebuilt.mkdir(parents=True)
    for name in SOURCES:
        source = comparison.ROOT / name
        if source.is_dir():
            shutil.copytree(source, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(source, folder / name)
    shutil.copy(wheel, prebuilt)
    shutil.copy(comparison.BUILD / "rankwise-hardware-tests", prebuilt)
    shutil.copytree(comparison.BUILD / "double", prebuilt / "double", symlinks=True)

    pip = [python, "-m", "pip", "install", "-q", "--no-compile", "--target", prebuilt / "packages"]
    subprocess.run([*pip, "cloudpickle", "pytest", "pytest-xdist"], check=True)
    subprocess.run([*pip, "--no-deps", "ml_dtypes"], check=True)  # NumPy is the machine's own.

    mpi = mpi_install.set_up("openmpi", comparison.MPI_FOLDER)
    benchmark = mpi_install.build(mpi, comparison.MPI_FOLDER)
    mpi_install.bundle(mpi, benchmark, prebuilt / "peers")


@comparison.exit_on_error()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the version that the machine has, or such an interpreter")
    parser.add_argument("wheel", type=Path)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    build(wheels.interpreter(options.python), options.wheel, options.folder)
    print(f"Copy {options.folder} to the machine, and run ./dev test-gpu in it.")


if __name__ == "__main__":
    main()
