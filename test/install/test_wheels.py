"""The wheels on old and new systems, in each CPython, and beside the frameworks."""

import os
import platform
import re
import shutil
import sys
import zipfile

import pytest

import conda_forge
from command_line import REPO
from installs import (
    DIGITS,
    call,
    check_cpp,
    check_digits,
    check_import_orders,
    install_wheel,
)
from wheels import LARGEST, VERSIONS, interpreter

SYSTEMS = REPO / "build" / "systems"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="debootstrap and chroot need root")


def environment_of(python, folder):
    call(python, "-m", "venv", folder / "env")
    return folder / "env" / "bin" / "python"


def test_every_wheel_is_small_and_has_a_notice_for_each_library(wheels):
    for version in VERSIONS:
        found = sorted(wheels.glob(f"*-cp{version.replace('.', '')}-*"))
        assert len(found) == 2 and "manylinux_2_28" in found[0].name
        for wheel in found:
            assert wheel.stat().st_size < LARGEST
            names = zipfile.ZipFile(wheel).namelist()
            [index] = [name for name in names if name.endswith("licenses/bundled/README")]
            text = zipfile.Path(wheel, index).read_text()
            libraries = re.findall(r"^rankwise\.libs/(.+)", "\n".join(names), re.MULTILINE)
            assert libraries
            for library in libraries:
                [package] = re.findall(rf"{re.escape(library)}: package (\S+)", text)
                assert any(f"licenses/bundled/{package}/" in name for name in names)


@pytest.mark.parametrize("version", VERSIONS)
def test_each_cpython(wheels, version, tmp_path):
    python = environment_of(interpreter(version), tmp_path)
    install_wheel(python, wheels)
    program = "import rankwise as rw; rw.init_process_group(); assert rw.all_reduce(1) == 2"
    for backend in ("shm", "tcp", "gloo"):
        call(
            python,
            "-m",
            "rankwise",
            "run",
            "-n",
            2,
            python,
            "-c",
            program,
            RANKWISE_BACKEND=backend,
        )


def debian(suite, *packages):
    root = SYSTEMS / suite
    if not (root / ".complete").exists():
        shutil.rmtree(root, ignore_errors=True)
        SYSTEMS.mkdir(parents=True, exist_ok=True)
        included = [f"--include={','.join(packages)}"] if packages else []
        call("unshare", "--mount", "debootstrap", "--variant=minbase", *included, suite, root)
        (root / ".complete").touch()
    return root


def check_in_system(root, python, version, wheels, backends):
    """That system's pip chooses the wheel. Returns its tag."""
    shutil.rmtree(root / "trial", ignore_errors=True)
    shutil.copytree(
        wheels, root / "trial", ignore=lambda _, names: [n for n in names if n[-4:] != ".whl"]
    )
    shutil.copy(DIGITS, root / "trial")
    tags = [f"--platform=manylinux_2_{minor}_{platform.machine()}" for minor in (17, 27, 28)]
    download = [sys.executable, "-m", "pip", "download", "-q", "--only-binary=:all:", *tags]
    call(
        *download,
        f"--python-version={version}",
        "-d",
        root / "trial",
        "scikit-learn",
        "cloudpickle",
    )

    mounts = 'mount -t proc proc "$0/proc" && mount --rbind /dev "$0/dev" && exec chroot "$0" "$@"'
    inside = ["unshare", "--mount", "--net", "sh", "-c", f"ip link set lo up && {mounts}", root]
    call(*inside, python, "-m", "venv", "/trial/env")
    inside.append("/trial/env/bin/python")
    call(*inside, "-m", "pip", "install", "--no-index", "-f", "/trial", "rankwise", "scikit-learn")
    check_digits(*inside, program=["/trial/digits.py"], backends=backends, XDG_CONFIG_HOME="/trial")
    [metadata] = root.glob("trial/env/lib/python3.*/site-packages/rankwise-*/WHEEL")
    return re.findall(r"manylinux_2_\d+", metadata.read_text())[0]


def bare_python():
    """A Python that has no C++ runtime of its own, so that rankwise gets the system's."""
    prefix = conda_forge.environment("bare", "python=3.10", "pip")
    for library in prefix.glob("lib/libstdc++*"):
        library.unlink()
    return prefix


@needs_root
def test_debian_11(wheels):
    root = debian("bullseye")
    if not (root / "opt" / "python").exists():  # Its own Python is 3.9.
        shutil.copytree(bare_python(), root / "opt" / "python", symlinks=True)
    tag = check_in_system(root, "/opt/python/bin/python3.10", "3.10", wheels, ["shm", "tcp"])
    assert tag == "manylinux_2_28"


@needs_root
def test_debian_unstable(wheels):
    root = debian("sid", "python3-venv")
    version = (root / "usr/bin/python3").readlink().name.removeprefix("python")
    tag = check_in_system(root, "python3", version, wheels, ["shm", "tcp", "gloo"])
    assert tag != "manylinux_2_28"


def test_glibc_2_28_with_the_oldest_libstdcxx(wheels, tmp_path):
    """conda-forge's sysroot has the C library of RHEL 8's family, whose loader starts each rank."""
    sysroot = conda_forge.environment(
        "sysroot", f"sysroot_{conda_forge.PLATFORM}=2.28", "libgcc-ng=7.5"
    )
    [loader] = sysroot.glob("*/sysroot/lib64/ld-2.28.so")
    python = environment_of(bare_python() / "bin" / "python", tmp_path)
    [wheel] = wheels.glob("*-cp310-*manylinux_2_28*")
    call(python, "-m", "pip", "install", "-q", wheel, "scikit-learn")
    folders = f"{loader.parent}:{sysroot / 'lib'}:{conda_forge.oldest_libstdcxx().parent}"
    start = [loader, "--library-path", folders, python]
    maps = call(*start, "-c", "import rankwise; print(open('/proc/self/maps').read())")
    assert "libc-2.28.so" in maps and "libstdc++.so.6.0.24" in maps
    check_digits(python, program=[*start, DIGITS])


def test_beside_condas_frameworks(wheels, frameworks_of_conda):
    install_wheel(frameworks_of_conda, wheels)
    check_digits(frameworks_of_conda)
    check_import_orders(frameworks_of_conda, "shm tcp gloo")


def test_beside_the_frameworks_of_pypi(wheels, frameworks_of_pypi):
    install_wheel(frameworks_of_pypi, wheels)
    check_import_orders(frameworks_of_pypi, "shm tcp gloo")


def test_cpp_from_the_wheel(wheels, tmp_path):
    python = environment_of(sys.executable, tmp_path)
    install_wheel(python, wheels)
    check_cpp(python, tmp_path)
