"""Installing with pip, as a user does: from a copy of the sources into a new environment."""

import os
import shutil
import subprocess
import sys

import pytest

from command_line import PATIENCE, REPO, environment

PROGRAM = """
import importlib.metadata, importlib.resources, sys
import rankwise as rw

package = importlib.resources.files("rankwise")
assert str(package).startswith(sys.prefix)
assert (package / "py.typed").is_file() and (package / "_native.pyi").is_file()
for group in ("torch.backends", "torch.distributed.backends"):
    [entry] = importlib.metadata.entry_points(group=group)
    assert entry.name == "rankwise" and entry.load()() is None  # Even with no torch.
with rw.Group("ucx") as group:
    group.barrier()
rw.init_process_group("gloo")
sys.stdout.write(f"sum {rw.all_reduce(rw.get_rank() + 1)}\\n")
"""


def call(*command, cwd, succeeds=True, **variables):
    env = environment(**variables)
    del env["PYTHONPATH"]
    result = subprocess.run(
        command, cwd=cwd, env=env, capture_output=True, text=True, timeout=10 * PATIENCE
    )
    assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture
def sources(tmp_path):
    """The files that git tracks or would track, as they are now."""
    names = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=REPO)
    copy = tmp_path / "my sources"
    for name in names.split("\0"):
        if (REPO / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPO / name, copy / name)
    return copy


def test_pip_installs_from_git_and_needs_no_sources_afterwards(sources, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Sources"]):
        call("git", *identity, *command, cwd=sources)
    call(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    programs = tmp_path / "env" / "bin"
    # pip builds in a new directory each time, which would defeat a compiler cache.
    relative = {"CCACHE_BASEDIR": os.fspath(tmp_path), "TMPDIR": os.fspath(tmp_path)}
    call(programs / "pip", "install", f"git+{sources.as_uri()}", cwd=tmp_path, **relative)
    shutil.rmtree(sources)

    installed = call(programs / "pip", "freeze", cwd=tmp_path).splitlines()
    assert [line[:5] for line in installed] == ["cloud", "numpy", "rankw"]
    (tmp_path / "program.py").write_text(PROGRAM)
    assert (
        call(programs / "rankwise", "run", "-n", "3", "program.py", cwd=tmp_path) == "sum 6\n" * 3
    )
    assert "Wrong values: 0" in call(programs / "rankwise", "bench", "-e", "8", cwd=tmp_path)


@pytest.mark.parametrize(
    ("hide", "package"),
    [
        ("-DCMAKE_DISABLE_FIND_PACKAGE_fmt=ON", "libfmt-dev"),
        ("-DCMAKE_DISABLE_FIND_PACKAGE_OpenSSL=ON", "libssl-dev"),
        ("-DCMAKE_DISABLE_FIND_PACKAGE_Gloo=ON", "libgloo-dev"),
        ("-DCMAKE_DISABLE_FIND_PACKAGE_ucx=ON -DRANKWISE_UCX=ON", "libucx-dev"),
        ("-DRANKWISE_UV_INCLUDE=OFF", "libuv1-dev"),
    ],
)
def test_a_missing_library_is_named_by_its_package(hide, package, tmp_path):
    command = ["cmake", "-S", REPO, "-B", "build", "-GNinja", *hide.split()]
    text = call(*command, cwd=tmp_path, succeeds=False)
    assert f"apt-get install {package}" in text
