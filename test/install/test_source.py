"""Builds from source with the oldest and the newest tools, and into other people's Pythons."""

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

import conda_forge
from installs import call, check_cpp, check_digits, check_import_orders, copy_of_sources

GCC = f"gxx_{conda_forge.PLATFORM}"
TOOLCHAINS = {
    "oldest": [f"{GCC}=11.1", "fmt=8.0", "openssl=1.1.1", "libuv=1.40", "ucx=1.13", "python=3.10"],
    "newest": [f"{GCC}>=16", "fmt>=12.2", "openssl>=3.6", "libuv", "ucx", "python=3.14"],
    "clang": [
        "clangxx>=22",
        GCC,
        "fmt=11",
        "openssl=3",
        "libuv",
        "ucx",
        "python=3.12",
    ],
}
EVERYWHERE = [f"sysroot_{conda_forge.PLATFORM}=2.28", "cmake", "ninja", "pkg-config"]
STRICT = "-DRANKWISE_WERROR=ON -DRANKWISE_UCX=ON -DRANKWISE_NCCL=ON"


@pytest.fixture
def folder():
    """pytest's own folders are closed to other users."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@pytest.mark.parametrize("name", TOOLCHAINS)
def test_every_dependency_from_conda_forge_without_root(name, folder, gpu_headers):
    prefix = conda_forge.environment(name, *TOOLCHAINS[name], *EVERYWHERE, "pip", "scikit-learn")
    python = folder / "env" / "bin" / "python"
    call(prefix / "bin" / "python", "-m", "venv", "--system-site-packages", folder / "env")
    call(python, "-m", "pip", "install", "-q", "setuptools>=69", "pybind11>=3,<4", "cloudpickle")
    sources = copy_of_sources(folder / "sources")

    (cache := conda_forge.FOLDER / "ccache").mkdir(exist_ok=True)
    activate = 'for each in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do . "$each"; done'
    chosen = f'CMAKE_ARGS="{STRICT}"' + " CXX=clang++" * (name == "clang")
    start = ["bash", "-c", f'{activate} >/dev/null; {chosen} exec "$@"', "-"]
    if os.geteuid() == 0:
        call("chown", "-R", "nobody", folder, cache)
        start = [
            shutil.which("setpriv"),
            "--reuid=nobody",
            "--regid=nogroup",
            "--clear-groups",
            *start,
        ]
    variables = {
        "CONDA_PREFIX": prefix,
        "PATH": f"{prefix / 'bin'}:/usr/bin:/bin",
        "CMAKE_INCLUDE_PATH": gpu_headers,
        "CCACHE_DIR": cache,
        "CCACHE_BASEDIR": folder,
        "HOME": folder,
        "XDG_CONFIG_HOME": folder,
    }
    install = [python, "-m", "pip", "install", "-v", "--no-build-isolation", "--no-index", sources]
    assert not re.findall(
        r".*(?:\S: warning: |CMake Warning).*", call(*start, *install, **variables)
    )

    [library] = folder.glob("env/lib/python3.*/site-packages/rankwise/lib/librankwise.so.*")
    for line in call("ldd", library).splitlines():
        if any(each in line for each in ("libfmt", "libssl", "libuv", "libstdc++")):
            assert str(prefix) in line
    check_digits(*start, python, backends=["shm", "tcp", "ucx"], **variables)
    check_cpp(python, folder, *start, **variables)


@pytest.mark.parametrize("origin", ["conda", "pypi"])
def test_built_by_the_systems_compiler_beside_the_frameworks(origin, request, tmp_path):
    python = request.getfixturevalue(f"frameworks_of_{origin}")
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--force-reinstall"]
    call(
        *pip,
        "--no-deps",
        copy_of_sources(tmp_path / "sources"),
        CCACHE_BASEDIR=tmp_path / "sources",
    )
    # PyPI's Open MPI brings UCX 1.20, which cannot connect over loopback.
    check_import_orders(python, "shm tcp gloo" + " ucx" * (origin == "conda"))
