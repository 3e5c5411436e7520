"""Installs Open MPI, MPICH and mpi4py, and knows how to build for them and start them."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from processes import Command, ProcessError, run

_BENCH = Path(__file__).resolve().parents[1] / "bench"
_SOURCES = ["data.cpp", "core_latency.cpp", "options.cpp", "plan.cpp", "report.cpp", "mpi_main.cpp"]

_BUNDLED_BENCHMARK = "rankwise-bench-mpi"

TITLES = {"openmpi": "Open MPI", "mpich": "MPICH"}
_DEBIAN_PACKAGES = {
    "openmpi": ["openmpi-bin", "libopenmpi-dev"],
    "mpich": ["mpich", "libmpich-dev"],
}

# No one shared-memory transport is the fastest at every size, so each MPI runs with each of its
# own. The first is its default. Open MPI 4 calls its sm component vader.
TRANSPORTS = {
    "openmpi": {
        "sm": {"OMPI_MCA_pml": "ob1"},
        "sm-copy": {
            "OMPI_MCA_pml": "ob1",
            "OMPI_MCA_smsc": "^cma",
            "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
        },
        "ucx": {
            "OMPI_MCA_pml": "ucx",
            "OMPI_MCA_pml_ucx_tls": "any",
            "OMPI_MCA_pml_ucx_devices": "any",
        },
        # Collectives with shared memory of their own: sm up to Open MPI 5, and xhc from 6.
        "coll/sm": {"OMPI_MCA_pml": "ob1", "OMPI_MCA_coll_sm_priority": "100"},
        "coll/xhc": {"OMPI_MCA_pml": "ob1", "OMPI_MCA_coll_xhc_priority": "100"},
    },
    "mpich": {"shm": {}, "ucx": {"MPIR_CVAR_NOLOCAL": "1"}},
}


@dataclass(frozen=True)
class Mpi:
    name: str
    origin: str
    mpiexec: Path
    include: Path
    library: Path

    def launcher(self, ranks: int) -> list[str]:
        """The start of a command that runs unbound ranks on this host."""
        if self.name == "openmpi":
            where = ["--host", f"localhost:{ranks}", "--oversubscribe", "--bind-to", "none"]
        else:
            where = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
            where += ["-bind-to", "none"]
        return [str(self.mpiexec), "-n", str(ranks), *where]

    def has(self, transport: str) -> bool:
        """Open MPI ignores the priority of a component that it lacks, so this asks."""
        framework, _, component = transport.partition("/")
        if not component:
            return True
        listing = run(
            Command([str(self.mpiexec.with_name("ompi_info")), "--parsable"], self._home())
        )
        return f"mca:{framework}:{component}:" in listing

    def _home(self) -> dict[str, str]:
        """Tells an Open MPI that `bundle` has moved where it is now."""
        if not self.mpiexec.with_name(_BUNDLED_BENCHMARK).exists():
            return {}
        prefix = self.mpiexec.parents[1]
        names = ["OPAL_PREFIX", "PMIX_PREFIX", "PRTE_PREFIX"]
        return {"LD_LIBRARY_PATH": str(prefix / "lib"), **dict.fromkeys(names, str(prefix))}

    def environment(self, ranks: int, transport: str = "") -> dict[str, str]:
        variables = self._home() | {
            "UCX_TLS": "self,sm",
            "FI_PROVIDER": "shm",
            "MPI4PY_LIBMPI": str(self.library),
        }
        oversubscribed = is_oversubscribed(ranks)
        if self.name == "openmpi":
            variables |= {
                "OMPI_ALLOW_RUN_AS_ROOT": "1",
                "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
                "OMPI_MCA_btl": "self,vader",
                "OMPI_MCA_oob_tcp_if_include": "lo",
                "PRTE_MCA_if_include": "lo",
                # Yielding costs time when every rank has a core, and spinning when not.
                "OMPI_MCA_mpi_yield_when_idle": str(int(oversubscribed)),
            }
        elif oversubscribed:
            variables["MPIR_CVAR_POLLS_BEFORE_YIELD"] = "1"
        return variables | TRANSPORTS[self.name][transport or next(iter(TRANSPORTS[self.name]))]


def is_oversubscribed(ranks: int) -> bool:
    return ranks > len(os.sched_getaffinity(0))


def set_up(name: str, directory: Path) -> Mpi:
    """Returns an MPI from `directory`, conda-forge or Debian: the first that has it."""
    prefix = directory / name
    mpiexec = prefix / "bin" / "mpiexec"
    if not mpiexec.exists() and shutil.which("micromamba"):
        channel = ["--override-channels", "-c", "conda-forge"]
        _call(["micromamba", "create", "-q", "-y", "-p", str(prefix), *channel, name])
    if mpiexec.exists():
        return Mpi(name, "conda-forge", mpiexec, prefix / "include", prefix / "lib" / "libmpi.so")
    return _debian_mpi(name)


def build(mpi: Mpi, directory: Path) -> Path:
    """Compiles the benchmark for `mpi` as CMake's release build does for rankwise."""
    if (bundled := mpi.mpiexec.with_name(_BUNDLED_BENCHMARK)).exists():
        return bundled
    binary = directory / f"bench-{mpi.name}-{mpi.origin.lower()}"
    sources = [_BENCH / name for name in _SOURCES]
    inputs = [*sources, *_BENCH.glob("*.h"), Path(__file__), mpi.library]
    if binary.exists() and binary.stat().st_mtime > max(path.stat().st_mtime for path in inputs):
        return binary
    directory.mkdir(parents=True, exist_ok=True)
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    flags = ["-std=c++20", "-O3", "-DNDEBUG", "-DOMPI_SKIP_MPICXX", "-DMPICH_SKIP_MPICXX"]
    flags += ["-isystem", str(mpi.include)]
    libraries = [str(mpi.library), f"-Wl,-rpath,{mpi.library.parent}", "-lfmt"]
    _call([*compiler, *flags, *map(str, sources), *libraries, "-o", str(binary)])
    return binary


def bundle(mpi: Mpi, benchmark: Path, directory: Path) -> None:
    """Copies conda-forge's Open MPI and its benchmark, so that `set_up` finds them in `directory`
    on any machine. Of the libraries, it takes only those that these programs load.
    """
    if mpi.origin != "conda-forge":
        raise ProcessError("only conda-forge's Open MPI can be moved; put micromamba on PATH")
    source, target = mpi.mpiexec.parents[1], directory / mpi.name
    programs = [f"bin/{name}" for name in ("mpiexec", "ompi_info", "prte", "prted", "prterun")]
    modules = ["lib/ucx/libuct_cma.so.0", "lib/pmix/pmix_mca_pcompress_zlib.so"]
    copies = {target / name: source / name for name in [*programs, *modules]}
    copies[target / "bin" / _BUNDLED_BENCHMARK] = benchmark
    listing = run(Command(["ldd", *map(str, copies.values())]))
    for name, path in re.findall(r"(\S+) => (.+) \(0x", listing):
        if Path(path).resolve().is_relative_to(source.resolve()) or name.startswith("libfmt"):
            copies[target / "lib" / name] = Path(path)
    for copy, original in copies.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(original, copy)
    for name in ("etc", "share/openmpi", "share/pmix", "share/prte"):
        shutil.copytree(source / name, target / name)


def set_up_mpi4py(directory: Path) -> list[Path]:
    """Returns what must be added to PYTHONPATH to import mpi4py."""
    if importlib.util.find_spec("mpi4py") is not None:
        return []
    target = directory / f"mpi4py-{sys.implementation.cache_tag}"
    if not (target / "mpi4py").is_dir():
        # The wheels work with either MPI; a build from source would be tied to one.
        pip = [sys.executable, "-m", "pip", "install", "-q", "--only-binary", ":all:"]
        _call([*pip, "--target", str(target), "mpi4py>=4.1"])
    return [target]


def _debian_mpi(name: str) -> Mpi:
    mpiexec = Path(f"/usr/bin/mpiexec.{name}")
    pattern = {"openmpi": "*/openmpi/include/mpi.h", "mpich": "*/mpich/include/mpi.h"}[name]
    if not (mpiexec.exists() and any(Path("/usr/lib").glob(pattern))):
        if not shutil.which("apt-get"):
            raise ProcessError(f"installing {TITLES[name]} needs micromamba or apt-get on PATH")
        apt = ["apt-get", "-qq"] if os.geteuid() == 0 else ["sudo", "apt-get", "-qq"]
        _call([*apt, "update"])
        _call([*apt, "install", "-y", "--no-install-recommends", *_DEBIAN_PACKAGES[name]])
    header = next(Path("/usr/lib").glob(pattern), None)
    if header is None:
        raise ProcessError(
            f"found no /usr/lib/{pattern}; put micromamba on PATH to use conda-forge"
        )
    library = {"openmpi": "openmpi/lib/libmpi.so", "mpich": "libmpich.so"}[name]
    return Mpi(name, "Debian", mpiexec, header.parent, header.parents[2] / library)


def _call(command: list[str]) -> None:
    print("+", shlex.join(command), file=sys.stderr, flush=True)
    try:
        subprocess.run(command, check=True, stdout=sys.stderr)
    except (OSError, subprocess.CalledProcessError) as error:
        raise ProcessError(f"set-up failed: {error}") from error
