"""Runs the same loops on rankwise, Open MPI and MPICH in turns, from C++ and from Python.

Other flags, such as -C, -b, -e, -f, -n and --in-place, go to the benchmark: `rankwise bench -h`
lists them.
"""

import argparse
import json
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import peers
import ratios
import sweep

_HERE = Path(__file__).resolve().parent
_BUILD = _HERE.parents[1] / "build"
_OUR_LOOP = [str(_HERE / "sweep.py"), "rankwise"]


class RunError(Exception):
    pass


@dataclass(frozen=True)
class Contender:
    library: str
    transport: str
    launcher: list[str]
    program: list[str]
    environment: dict[str, str]

    def __str__(self) -> str:
        return f"{self.library} ({self.transport})"

    def run(self, flags: list[str], output: Path, timeout: float) -> dict[str, Any]:
        """Runs one sweep, and returns its JSON."""
        command = [*self.launcher, *self.program, *flags, "--json", str(output)]
        output.unlink(missing_ok=True)
        with subprocess.Popen(
            command,
            env={**os.environ, "OMP_NUM_THREADS": "1", **self.environment},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            try:
                text = process.communicate(timeout=timeout)[0]
            except subprocess.TimeoutExpired:
                raise RunError(f"{self} took over {timeout:g} s; see --timeout") from None
            finally:
                # Not SIGKILL, after which an MPI launcher would leave its ranks spinning.
                process.terminate()
        if process.returncode != 0:
            raise RunError(f"{self} failed\n  {shlex.join(command)}\n{text[-3000:]}")
        report: dict[str, Any] = json.loads(output.read_text())
        return report


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--ranks", type=int, default=2, help="default: 2")
    add("--rounds", type=int, default=3, help="turns that each library gets (default: 3)")
    add("--only", choices=["cpp", "python"], help="compare in one language")
    add("--default-transports", action="store_true", help="skip each MPI's other transports")
    add("--no-pin", action="store_true", help="leave the placing of ranks to the kernel")
    add("--timeout", type=float, default=600, help="seconds for one sweep (default: 600)")
    add("--json", type=Path, metavar="FILE", help="also write every round's times to FILE")
    add(
        "--build-dir",
        type=Path,
        default=os.environ.get("RANKWISE_BUILD_DIR", _BUILD / "release"),
        help="a build with the Python package (default: build/release, else the installed one)",
    )
    add("--against", type=Path, metavar="DIR", help="compare with that build, in place of MPI")
    add("--peers-dir", type=Path, default=_BUILD / "peers", help="default: build/peers")
    options, flags = parser.parse_known_args()
    if options.ranks < 2 or options.rounds < 1:
        parser.error("a comparison needs 2 ranks or more, and 1 round or more")
    if options.json and not options.json.resolve().parent.is_dir():
        parser.error(f"--json: {options.json.parent} is not a directory")
    if options.against and not (options.against / "python" / "rankwise").is_dir():
        parser.error(f"--against: {options.against} is not a build with the Python package")
    pin = [] if options.no_pin else ["--pin"]
    return options, ["-C", ",".join(sweep.COLLECTIVES), *flags, *pin, "-c", "1"]


def python_path(directories: list[Path]) -> dict[str, str]:
    entries = [*map(str, directories), os.environ.get("PYTHONPATH", "")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, entries))}


def our_contender(options: argparse.Namespace, subcommand: str, program: list[str]) -> Contender:
    launcher = [sys.executable, "-m", "rankwise", subcommand, "--ranks", str(options.ranks)]
    environment = python_path([options.build_dir.resolve() / "python"])
    return Contender(ratios.OURS, "shm", launcher, program, environment)


def other_build(options: argparse.Namespace) -> tuple[list[Contender], list[Contender]]:
    """Returns the contender for C++ and that for Python."""
    environment = python_path([options.against.resolve() / "python"])
    cpp, python = (
        [replace(our_contender(options, *command), library="other", environment=environment)]
        for command in (("bench", []), ("run", _OUR_LOOP))
    )
    return cpp, python


def mpi_contenders(
    options: argparse.Namespace, scratch: Path
) -> tuple[list[Contender], list[Contender]]:
    """Sets the peers up. Returns those for C++ and those for Python."""
    directory = options.peers_dir.resolve()
    mpi4py = python_path([] if options.only == "cpp" else peers.set_up_mpi4py(directory))
    script = [sys.executable, str(_HERE / "sweep.py"), "mpi4py"]
    cpp, python = [], []
    for name, title in peers.TITLES.items():
        if name == "mpich" and peers.is_crowded(options.ranks):
            print("Leaving out MPICH, which spins when ranks outnumber cores", file=sys.stderr)
            continue
        mpi = peers.set_up(name, directory)
        binary = peers.build(mpi, directory)
        launcher = mpi.launcher(options.ranks)
        transports = list(peers.TRANSPORTS[name])
        for transport in transports[:1] if options.default_transports else transports:
            if not mpi.has(transport):
                print(f"Leaving out {transport}, which this {title} lacks", file=sys.stderr)
                continue
            if transport == "coll/sm" and peers.is_crowded(options.ranks):
                print("Leaving out coll/sm, which spins on a shared core", file=sys.stderr)
                continue
            environment = mpi.environment(options.ranks, transport)
            contender = Contender(title, transport, launcher, [str(binary)], environment)
            try:
                contender.run(["-C", "barrier", "-n", "1"], scratch / "probe.json", options.timeout)
            except RunError as error:
                if transport == transports[0]:
                    raise
                print(f"Leaving out a transport that does not start: {error}", file=sys.stderr)
                continue
            cpp.append(contender)
            python.append(Contender(title, transport, launcher, script, environment | mpi4py))
    return cpp, python


def take_turns(
    options: argparse.Namespace, contenders: list[Contender], flags: list[str], scratch: Path
) -> dict[str, Any]:
    runs = []
    versions = {}
    for number in range(options.rounds):
        # Every other round is reversed, so that a drift of the machine favours nobody.
        for contender in reversed(contenders) if number % 2 else contenders:
            print(f"round {number + 1} of {options.rounds}: {contender}", file=sys.stderr)
            report = contender.run(flags, scratch / "run.json", options.timeout)
            versions[contender.library] = report["library"]
            runs.append(ratios.Run(contender.library, contender.transport, report["results"]))
    return {"versions": versions, **ratios.summarise(runs)}


def describe_machine() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "cpu": next(models, platform.machine()),
        "cores": len(os.sched_getaffinity(0)),
        "kernel": platform.release(),
        "python": platform.python_version(),
        "load": os.getloadavg()[0],
    }


def compare(options: argparse.Namespace, flags: list[str], scratch: Path) -> dict[str, Any]:
    machine = describe_machine()
    # This first sweep finds bad flags before any set-up, and gives the Python loop its cells.
    ours = our_contender(options, "bench", [])
    cells = scratch / "cells.json"
    in_python = any(map(sweep.can_repeat, ours.run(flags, cells, options.timeout)["results"]))
    if options.only == "python" and not in_python:
        raise RunError(f"the Python loop has only {', '.join(sweep.COLLECTIVES)}, of float32 sums")
    cpp, python = other_build(options) if options.against else mpi_contenders(options, scratch)

    languages = {}
    if options.only != "python":
        # A bare flag is awaited by spinning, which needs a core for each rank.
        plain = options.against or peers.is_crowded(options.ranks)
        ours = our_contender(options, "bench", [] if plain else ["--limits"])
        languages["C++"] = take_turns(options, [ours, *cpp], flags, scratch)
    if options.only != "cpp" and in_python:
        ours = our_contender(options, "run", _OUR_LOOP)
        languages["Python"] = take_turns(options, [ours, *python], [str(cells)], scratch)
    settings = {"ranks": options.ranks, "rounds": options.rounds, "flags": flags}
    return {"machine": machine, **settings, "languages": languages}


def main() -> int:
    options, flags = parse_arguments()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            outcome = compare(options, flags, Path(scratch))
    except (RunError, peers.SetupError) as error:
        print(f"one_host.py: {error}", file=sys.stderr)
        return 1

    machine = "{cpu}, {cores} cores, Linux {kernel}, Python {python}, load {load:.1f} at the start"
    print(machine.format(**outcome["machine"]))
    print(f"{options.ranks} ranks, median of {options.rounds} rounds, flags: {shlex.join(flags)}")
    for language, summary in outcome["languages"].items():
        print(f"\n{language}: {'; '.join(summary['versions'].values())}")
        print(*ratios.table(language, summary), sep="\n")
    if options.json:
        options.json.write_text(json.dumps(outcome, indent=2) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
