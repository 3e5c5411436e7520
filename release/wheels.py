"""Builds an sdist in dist, and from it two wheels for each version of CPython.

The manylinux_2_28 wheel is made with conda-forge's compiler and libraries. They include no Gloo, so
a second wheel adds this system's Gloo to it, and has the newer tag that this takes. pip picks the
newest tag that a machine can run.
"""

import argparse
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import conda_forge
import notices

ROOT = Path(__file__).resolve().parents[1]
STAGE = ROOT / "build" / "wheel"
VERSIONS = ["3.10", "3.11", "3.12", "3.13", "3.14", "3.15"]
LARGEST = 10_000_000


def run(*command: object, **variables: str) -> None:
    subprocess.run(list(map(str, command)), env={**os.environ, **variables}, check=True)


def build_sdist() -> tuple[Path, Path]:
    """Returns it and its unpacked copy. Building from that shows that nothing is missing there."""
    # setuptools would add to the sdist whatever an earlier list of files names.
    for folder in [STAGE, *ROOT.glob("bindings/python/*.egg-info")]:
        shutil.rmtree(folder, ignore_errors=True)
    run(sys.executable, "-m", "build", "-qq", "--sdist", "-o", STAGE, ROOT)
    [sdist] = STAGE.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        archive.extractall(STAGE, filter="data")
    # pip would unpack it to a new place each time, which defeats the compiler cache.
    return sdist, (STAGE / sdist.name.removesuffix(".tar.gz")).rename(STAGE / "source")


class Toolchain:
    def __init__(self) -> None:
        compiler = f"gxx_{conda_forge.PLATFORM}=12", f"sysroot_{conda_forge.PLATFORM}=2.28"
        self.prefixes = [
            conda_forge.environment("wheel", *compiler, "fmt=12", "libuv", "ucx=1.13"),
            # OpenSSL loads its configuration from its prefix, so that must be a folder which only
            # root could make on a user's machine.
            conda_forge.environment("openssl", "--relocate-prefix=/opt/rankwise", "openssl=3.5"),
        ]

    def variables(self) -> dict[str, str]:
        compiler = conda_forge.compiler_of(self.prefixes[0])
        archive = subprocess.check_output([compiler, "-print-file-name=libstdc++.a"], text=True)
        # The process must have one C++ runtime, and RHEL 8's is old. So only what that lacks is
        # linked statically, as Red Hat's own newer compilers do it.
        runtime = [str(conda_forge.oldest_libstdcxx()), archive.strip()]
        linked = [f"-Wl,-rpath-link,{prefix / 'lib'}" for prefix in self.prefixes]
        options = {
            "CMAKE_PREFIX_PATH": ";".join(map(str, reversed(self.prefixes))),
            "CMAKE_CXX_STANDARD_LIBRARIES": shlex.join(runtime),
            "RANKWISE_GLOO": "OFF",
            "RANKWISE_NCCL": "ON",
            "RANKWISE_UCX": "ON",
        }
        flags = shlex.join(f"-D{name}={value}" for name, value in options.items())
        return {
            "CXX": str(compiler),
            "CXXFLAGS": shlex.quote(f"-ffile-prefix-map={ROOT}/="),
            "LDFLAGS": shlex.join(["-Wl,--exclude-libs,ALL", "-Wl,--as-needed", *linked]),
            "CMAKE_ARGS": f"{flags} {os.environ.get('CMAKE_ARGS', '')}",
        }


def build_gloo_module(source: Path) -> Path:
    folder = STAGE / "gloo"
    run("cmake", "-S", source, "-B", folder, "-GNinja", "-DRANKWISE_GLOO=ON", "--log-level=ERROR")
    run("cmake", "--build", folder, "--target", "rankwise-gloo")
    run("strip", folder / "librankwise-gloo.so")
    return folder / "librankwise-gloo.so"


def build_unpacked(python: str, source: Path, toolchain: Toolchain, folder: Path) -> Path:
    """Returns the folder of a wheel's files, which bundles nothing yet."""
    pip = [python, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, source]
    shutil.rmtree(source / "build", ignore_errors=True)
    run(*pip, PIP_ROOT_USER_ACTION="ignore", **toolchain.variables())
    [wheel] = folder.glob("*.whl")
    root = notices.unpack(wheel, folder / "unpacked")
    # Their search paths lead to the toolchain, which users do not have.
    package = root / "rankwise"
    for binary in [*package.glob("_native*.so"), *package.glob("rankwise-bench*")]:
        run("patchelf", "--force-rpath", "--set-rpath", "$ORIGIN/lib", binary)
    for binary in package.glob("lib/*.so*"):
        run("patchelf", "--remove-rpath", binary)
    return root


def repair(root: Path, toolchain: Toolchain, tag: str) -> Path:
    """Packs a wheel, and bundles all that it needs except UCX, whose drivers match the hardware."""
    folder = root.parents[1] / tag
    plain = notices.pack(root, folder / "plain")
    libraries = os.pathsep.join(str(prefix / "lib") for prefix in reversed(toolchain.prefixes))
    flags = ["--plat", tag, "--only-plat", "--exclude", "libuc?.so.0", "-w", folder, plain]
    with (folder / "auditwheel.log").open("w+") as log:
        variables = {**os.environ, "AUDITWHEEL_LD_LIBRARY_PATH": libraries}
        if subprocess.call(["auditwheel", "repair", *map(str, flags)], env=variables, stderr=log):
            sys.exit(Path(log.name).read_text())
    [wheel] = folder.glob("*.whl")
    notices.add_to(wheel, toolchain.prefixes)
    if (size := wheel.stat().st_size) > LARGEST:
        sys.exit(f"{wheel} has {size} bytes, and the limit is {LARGEST}")
    return wheel


def interpreter(given: str) -> str:
    if re.fullmatch(r"3\.\d+", given):
        prefix = conda_forge.environment(f"python{given}", f"python={given}", "pip")
        return str(prefix / "bin" / "python")
    return shutil.which(given) or sys.exit(f"./dev wheel: there is no program {given!r}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev wheel", description=__doc__)
    about = f"a version such as 3.12, or an interpreter (default: {VERSIONS[0]} to {VERSIONS[-1]})"
    parser.add_argument("pythons", metavar="PYTHON", nargs="*", default=VERSIONS, help=about)
    pythons = list(map(interpreter, parser.parse_args().pythons))

    toolchain = Toolchain()
    sdist, source = build_sdist()
    gloo = build_gloo_module(source)
    (ROOT / "dist").mkdir(exist_ok=True)
    shutil.copy(sdist, ROOT / "dist")
    for number, python in enumerate(pythons):
        root = build_unpacked(python, source, toolchain, STAGE / str(number))
        portable = repair(root, toolchain, f"manylinux_2_28_{platform.machine()}")
        shutil.copy(gloo, root / "rankwise" / "lib")
        for wheel in (portable, repair(root, toolchain, "auto")):
            shutil.copy(wheel, ROOT / "dist")
            print(f"==> dist/{wheel.name}, {wheel.stat().st_size / 1e6:.1f} MB", flush=True)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"./dev wheel: {shlex.join(error.cmd)} failed; its message is above")
