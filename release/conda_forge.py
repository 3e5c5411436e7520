"""Makes environments of conda-forge's packages under build/conda, for wheels and for tests."""

import hashlib
import platform
import shutil
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[1] / "build" / "conda"
PLATFORM = "linux-64" if platform.machine() == "x86_64" else f"linux-{platform.machine()}"


def environment(name: str, *arguments: str) -> Path:
    """Returns an environment with those packages. Flags of `micromamba create` may come first."""
    prefix = FOLDER / f"{name}-{hashlib.sha256(repr(arguments).encode()).hexdigest()[:6]}"
    complete = prefix / ".complete"
    if not complete.exists():
        if not shutil.which("micromamba"):
            sys.exit("This needs micromamba on PATH. `pip wheel .` builds a wheel for this system.")
        shutil.rmtree(prefix, ignore_errors=True)
        print(f"==> Installing from conda-forge: {' '.join(arguments)}", flush=True)
        create = ["micromamba", "create", "-q", "-y", "--override-channels", "-c", "conda-forge"]
        subprocess.run([*create, "-p", str(prefix), *arguments], check=True)
        complete.touch()
    return prefix


def compiler_of(prefix: Path) -> Path:
    return prefix / "bin" / f"{platform.machine()}-conda-linux-gnu-g++"


def oldest_libstdcxx() -> Path:
    """GCC 7's, which has exactly what manylinux_2_28 lets a wheel use."""
    return environment("libstdcxx", "libstdcxx-ng=7.5") / "lib" / "libstdc++.so.6"
