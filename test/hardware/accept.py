"""Tests and measures rankwise on this machine's GPUs and cores, in at most 8 minutes.

The stages run from the most basic on, each within its own time limit, and a failure does not stop
the later ones. It downloads nothing, so python3 must have NumPy, CuPy, PyTorch and JAX.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
PREBUILT = ROOT / "prebuilt"
"""It exists in a folder from ./dev gpu-kit. In the repository, `build` has the same things."""
BINARIES = PREBUILT if PREBUILT.is_dir() else ROOT / "build" / "release"
PEERS = PREBUILT / "peers" if PREBUILT.is_dir() else ROOT / "build" / "peers"
RANKWISE = [sys.executable, "-m", "rankwise"]
TIME_TO_REPORT = 3
"""The last seconds of a stage, in which an interrupted program may say how far it got."""

Command = list[object]


class Machine(NamedTuple):
    gpus: int
    cores: int
    on_doubles: bool
    results: Path

    def ranks(self, count: int, *program: object) -> Command:
        """NCCL lets ranks share a GPU only if it takes them for different hosts."""
        apart = ["bash", "-c", 'NCCL_HOSTID=$RANK exec "$@"', "-"] if count > self.gpus else []
        return [*RANKWISE, "run", "-n", count, *apart, *program]

    def on_all_gpus(self, *program: object) -> Command:
        return self.ranks(max(self.gpus, 2), *program)

    def pytest(self, *names: str) -> Command:
        files = [f"test/python/gpu/test_gpu_{name}.py" for name in names]
        flags = ["-v", "-m", "not builds", "-p", "no:cacheprovider", "--durations", 10]
        flags += ["-n", min(8, self.cores), "--dist", "worksteal"]
        real = [] if self.on_doubles else ["--gpu"]
        return [sys.executable, "-m", "pytest", *flags, *real, *files]


def nccl_benchmarks(machine: Machine) -> Iterator[Command]:
    def bench(name: str, *flags: object) -> Command:
        brief = ["-n", 2, "--batches", 1, "-e", "2M"] if machine.on_doubles else []
        return [*RANKWISE, "bench", "--gpu", *flags, *brief, "--json", machine.results / name]

    calls = ["-C", "all_reduce,broadcast,all_gather,send_recv"]
    if machine.gpus > 1:
        yield machine.on_all_gpus(*bench("nccl.json", *calls, "-f", 4, "-n", 100))
        return
    # Two ranks on one GPU take turns for milliseconds, which hides what a call adds. One rank
    # shows that, although for NCCL its collectives are only copies.
    yield machine.ranks(1, *bench("nccl-1.json", *calls, "-f", 16, "-n", 200))
    few = ["-f", 64, "-e", "2M", "-n", 10, "--batches", 3]
    yield machine.ranks(2, *bench("nccl-2.json", *calls, *few))


def cpu_benchmarks(machine: Machine) -> Iterator[Command]:
    flags = ["--only", "cpp", "--mpi", "openmpi", "--peers-dir", PEERS, "--rounds", 1]
    flags += ["-C", "all_reduce", "-f", 8, "-e", "16M", "--batches", 3]
    for ranks in (2, 4, 8, 16):
        if ranks <= max(machine.cores, 2):
            output = ["--json", machine.results / f"cpu-{ranks}.json"]
            yield [
                sys.executable,
                "benchmarks/compare/one_host.py",
                f"--ranks={ranks}",
                *flags,
                *output,
            ]


def training(machine: Machine) -> Iterator[Command]:
    script = ROOT / "test" / "hardware" / "training.py"
    flags = ["--json", machine.results / "training.json", *["--cpu"] * machine.on_doubles]
    yield machine.on_all_gpus(sys.executable, script, *flags)


class Stage(NamedTuple):
    seconds: int
    commands: Callable[[Machine], Iterator[Command] | list[Command]]


STAGES = {
    "doctor": Stage(15, lambda _: [[*RANKWISE, "doctor"]]),
    "cpp": Stage(45, lambda on: [on.on_all_gpus(BINARIES / "rankwise-hardware-tests")]),
    "python": Stage(75, lambda on: [on.pytest("calls", "first_calls", "frameworks", "set_up")]),
    "faults": Stage(75, lambda on: [on.pytest("faults", "late_errors", "members")]),
    "graphs": Stage(35, lambda on: [on.pytest("streams")]),
    "torch": Stage(50, lambda on: [on.pytest("torch_backend")]),
    "training": Stage(50, training),
    "nccl-speed": Stage(45, nccl_benchmarks),
    "cpu-speed": Stage(80, cpu_benchmarks),
}


def run_stage(stage: Stage, machine: Machine, log: Path) -> str:
    deadline = time.monotonic() + stage.seconds - TIME_TO_REPORT
    outcome = "passed"
    with log.open("a", buffering=1) as output:
        for command in stage.commands(machine):
            words = list(map(str, command))
            print("+", shlex.join(words), file=output)
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            with subprocess.Popen(words, cwd=ROOT, start_new_session=True, **streams) as process:
                try:
                    if process.wait(deadline - time.monotonic()) != 0:
                        outcome = "FAILED"
                except subprocess.TimeoutExpired:
                    process.send_signal(signal.SIGINT)
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(TIME_TO_REPORT)
                    return "TIMED OUT"
                finally:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
    return outcome


def figures(results: Path) -> Iterator[str]:
    for path in sorted(results.glob("*.json"), key=lambda each: (len(each.name), each.name)):
        if not path.stat().st_size:  # Its benchmark did not finish.
            continue
        data = json.loads(path.read_text())
        if path.stem.startswith("nccl"):
            small = [row for row in data if row["size"] <= 4096]
            added = statistics.median(row["time_us"] - row["nccl_us"] for row in small)
            on_host = statistics.median(row["host_us"] - row["nccl_host_us"] for row in small)
            ratios = [row["nccl_us"] / row["time_us"] for row in data if row["size"] >= 1 << 20]
            yield (
                f"{path.name}: a call of up to 4 KiB takes {added:.1f} us more than plain "
                f"NCCL's, and the host {on_host:.1f} us more; from 1 MiB the speed is at least "
                f"{min(ratios):.2f} of NCCL's"
            )
        elif path.stem.startswith("cpu"):
            ratio = data["languages"]["C++"]["geometric_means"]["all_reduce"]
            yield f"{path.name}: all_reduce is {ratio:.2f} times as fast as Open MPI's"
        else:
            for row in data:
                yield (
                    "{name}: {wrapper} on {backend} takes {step_ms:.1f} ms a step, and at most "
                    "{peak_mib:.0f} MiB".format(name=path.name, **row)
                )


def prepend(variable: str, *folders: Path) -> None:
    entries = [*map(str, folders), os.environ.get(variable, "")]
    os.environ[variable] = os.pathsep.join(filter(None, entries))


def set_up(wheel: Path | None, on_doubles: bool, scratch: Path) -> None:
    """Points the environment at the wheel, or without one at build/release."""
    build = scratch if wheel else BINARIES
    if wheel:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(scratch / "python")
        for program in scratch.glob("python/rankwise/rankwise-bench*"):
            program.chmod(0o755)
        (scratch / "double").symlink_to(BINARIES / "double")
    prepend("PYTHONPATH", build / "python", PREBUILT / "packages")
    libraries = [build / "python" / "rankwise" / "lib" if wheel else build]
    if on_doubles:
        libraries.append(build / "double")
    elif importlib.util.find_spec("nvidia") and (nccl := importlib.util.find_spec("nvidia.nccl")):
        libraries += [Path(folder, "lib") for folder in nccl.submodule_search_locations]
    prepend("LD_LIBRARY_PATH", *libraries)
    os.environ.update(
        RANKWISE_BUILD_DIR=str(build),
        XDG_CONFIG_HOME=str(scratch / "config"),
        PYTHONUNBUFFERED="1",
        NCCL_SOCKET_IFNAME="lo",
        NCCL_IB_DISABLE="1",
        GLOO_SOCKET_IFNAME="lo",
    )


def count_gpus() -> int:
    program = "from rankwise import _native; print(_native.count_gpus())"
    result = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True)
    if result.returncode != 0:
        sys.exit(f"./dev test-gpu: {sys.executable} cannot import rankwise; its error is above")
    return int(result.stdout)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev test-gpu", description=__doc__)
    add = parser.add_argument
    kit = next(PREBUILT.glob("*.whl"), None)
    add("wheel", nargs="?", type=Path, default=kit, help="default: the kit's, else build/release")
    add("--results", type=Path, metavar="DIR", help="default: build/gpu-results/DATE-TIME")
    add("--only", nargs="+", choices=STAGES, default=list(STAGES), help="run these stages alone")
    add("--doubles", action="store_true", help="rehearse on the stand-ins for CUDA and NCCL")
    options = parser.parse_args()
    if options.wheel and not zipfile.is_zipfile(options.wheel):
        parser.error(f"{options.wheel} is not a wheel")
    default = ROOT / "build" / "gpu-results" / time.strftime("%Y%m%d-%H%M%S")
    options.results = (options.results or default).resolve()
    if any(options.results.glob("*")):
        parser.error(f"{options.results} is not empty")
    return options


def main() -> int:
    options = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        set_up(options.wheel, options.doubles, Path(scratch))
        cores = len(os.sched_getaffinity(0))
        machine = Machine(count_gpus(), cores, options.doubles, options.results)
        if machine.gpus == 0:
            sys.exit("./dev test-gpu: there is no GPU; see `rankwise doctor`, or pass --doubles")
        machine.results.mkdir(parents=True, exist_ok=True)

        def report(line: str) -> None:
            print(line, flush=True)
            with (machine.results / "summary.txt").open("a") as summary:
                print(line, file=summary)

        report(f"{machine.gpus} {'pretended ' * options.doubles}GPUs and {cores} cores")
        outcomes = set()
        for number, (name, stage) in enumerate(STAGES.items(), 1):
            if name in options.only:
                start = time.monotonic()
                outcome = run_stage(stage, machine, machine.results / f"{number}-{name}.log")
                outcomes.add(outcome)
                report(f"{name:12}{outcome:10}{time.monotonic() - start:4.0f} of {stage.seconds} s")
        for line in figures(machine.results):
            report(line)
    print(f"The logs and figures are in {machine.results}")
    return int(outcomes != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
