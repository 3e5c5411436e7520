"""Installing with pip, as a user does: from a copy of the sources into a new environment."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pybind11
import pytest

import notices
from command_line import BUILD, PATIENCE, REPO, environment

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


@pytest.mark.builds
def test_pip_installs_from_git_and_needs_no_sources_afterwards(sources, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Sources"]):
        call("git", *identity, *command, cwd=sources)
    call(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    programs = tmp_path / "env" / "bin"
    # pip builds in a new directory each time, which would defeat a compiler cache.
    steady = {
        "CCACHE_BASEDIR": os.fspath(tmp_path),
        "TMPDIR": os.fspath(tmp_path),
        "CXXFLAGS": shlex.quote(f"-I{pybind11.get_include()}"),
    }
    call(programs / "pip", "install", f"git+{sources.as_uri()}", cwd=tmp_path, **steady)
    shutil.rmtree(sources)

    installed = call(programs / "pip", "freeze", cwd=tmp_path).splitlines()
    assert [line[:5] for line in installed] == ["cloud", "numpy", "rankw"]
    (tmp_path / "program.py").write_text(PROGRAM)
    assert (
        call(programs / "rankwise", "run", "-n", "3", "program.py", cwd=tmp_path) == "sum 6\n" * 3
    )
    assert "Wrong values: 0" in call(programs / "rankwise", "bench", "-e", "8", cwd=tmp_path)


def test_the_sdist_has_every_source(sources, tmp_path):
    """So it builds whatever a checkout builds."""
    tracked = call("git", "ls-files", "-z", cwd=REPO).split("\0")
    expected = {name for name in tracked if (sources / name).is_file()}
    build = "import sys, setuptools.build_meta as backend; backend.build_sdist(sys.argv[1])"
    call(sys.executable, "-c", build, tmp_path, cwd=sources)
    with tarfile.open(*tmp_path.glob("rankwise-*.tar.gz")) as sdist:
        packed = {name.partition("/")[2] for name in sdist.getnames()}
    assert expected - packed <= {".ci/run", ".gitignore"}


def wheel_that_bundles(library, folder):
    root = folder / "unpacked"
    for name, text in [
        (f"rankwise.libs/{library}", ""),
        ("rankwise-0.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n"),
    ]:
        (root / name).parent.mkdir(parents=True)
        (root / name).write_text(text)
    return notices.pack(root, folder / "packed")


@pytest.mark.skipif(not shutil.which("dpkg-query"), reason="the notices come from Debian packages")
class TestNotices:
    def test_a_bundled_library_gets_its_notice_and_the_licence_that_it_cites(self, tmp_path):
        notices.add_to(wheel := wheel_that_bundles("libcrypto-0123abcd.so.3", tmp_path))
        folder = zipfile.Path(wheel, "rankwise-0.dist-info/licenses/bundled/")
        [package] = [path for path in folder.iterdir() if path.name.startswith("libssl3")]
        assert "OpenSSL" in (package / "copyright").read_text()
        assert "source openssl=3" in (folder / "README").read_text()
        assert (folder / "common/Apache-2.0").exists() and (folder / "pybind11/LICENSE").exists()

    def test_a_library_of_unknown_origin_is_refused(self, tmp_path):
        with pytest.raises(SystemExit, match=r"libstray\.so\.1 is from no conda or Debian package"):
            notices.add_to(wheel_that_bundles("libstray-0123abcd.so.1", tmp_path))


def test_the_library_has_a_versioned_name_and_exports_only_its_own_symbols():
    library = BUILD / "librankwise.so"
    assert "soname: [librankwise.so.0.2]" in call("readelf", "-d", library, cwd=BUILD)
    for line in call("nm", "-DC", "--defined-only", library, cwd=BUILD).splitlines():
        name, _, version = line[19:].partition("@@")
        if version:
            name = re.sub(r"^(typeinfo|typeinfo name|vtable) for ", "", name)
            assert re.match(r"rw_\w+$|rankwise::(\w+[(\[]|[A-Z]|rpc::|detail::)", name)
            assert version.endswith("_PRIVATE") == name.startswith("rankwise::detail::")
        else:
            assert name.startswith("RANKWISE")


def test_the_binaries_let_a_conda_python_choose_its_own_libraries():
    """A RUNPATH would hide the interpreter's search path."""
    for binary in [*BUILD.glob("librankwise*.so"), *BUILD.glob("python/rankwise/_native*.so")]:
        assert "RUNPATH" not in call("readelf", "-d", binary, cwd=BUILD)


@pytest.mark.parametrize(
    ("hide", "packages"),
    [
        ("-DCMAKE_DISABLE_FIND_PACKAGE_fmt=ON", "libfmt-dev fmt-devel fmt"),
        ("-DCMAKE_DISABLE_FIND_PACKAGE_OpenSSL=ON", "libssl-dev openssl-devel openssl"),
        ("-DCMAKE_DISABLE_FIND_PACKAGE_Gloo=ON -DRANKWISE_GLOO=ON", "libgloo-dev"),
        ("-DCMAKE_DISABLE_FIND_PACKAGE_ucx=ON -DRANKWISE_UCX=ON", "libucx-dev ucx-devel ucx"),
        ("-DRANKWISE_UV_INCLUDE=OFF", "libuv1-dev libuv-devel libuv"),
    ],
)
def test_a_missing_library_is_named_by_its_packages(hide, packages, tmp_path):
    command = ["cmake", "-S", REPO, "-B", "build", "-GNinja", *hide.split()]
    text = call(*command, cwd=tmp_path, succeeds=False)
    found = re.findall(r"(?:apt-get install|dnf install|conda install -c conda-forge) (\S+)", text)
    assert found == packages.split()
