"""Runs the same loops on rankwise, Open MPI and MPICH in turns, from C++ and from Python.

Other flags, such as -C, -b, -e, -f, -n and --in-place, go to the benchmark: `rankwise bench -h`
lists them.
"""

import argparse
import json
import os
import shlex
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import comparison
import mpi_install
import ratios
import sweep
from processes import Command, ProcessError


class Contender(NamedTuple):
    library: str
    transport: str
    command: Command

    def __str__(self) -> str:
        return f"{self.library} ({self.transport})"


def rank_counts(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]


def counts_up_to(cores: int) -> list[int]:
    """The powers of two from 2 on, and then the number of cores."""
    return sorted({*(1 << power for power in range(1, cores.bit_length())), max(cores, 2)})


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--ranks", type=rank_counts, metavar="LIST", help="default: 2, 4, 8... up to the cores")
    add("--rounds", type=int, default=3, help="turns that each library gets (default: 3)")
    add("--only", choices=["cpp", "python"], help="compare in one language")
    add("--mpi", choices=mpi_install.TITLES, help="compare with this MPI alone")
    add("--default-transports", action="store_true", help="skip each MPI's other transports")
    add("--no-pin", action="store_true", help="leave the placing of ranks to the kernel")
    add("--timeout", type=float, default=600, help="seconds for one sweep (default: 600)")
    add("--json", type=Path, metavar="FILE", help="also write every round's times to FILE")
    add(
        "--build-dir",
        type=Path,
        default=comparison.BUILD,
        help="a build with the Python package (default: build/release, else the installed one)",
    )
    add("--against", type=Path, metavar="DIR", help="compare with that build, in place of MPI")
    add("--peers-dir", type=Path, default=comparison.MPI_FOLDER, help="default: build/peers")
    options, flags = parser.parse_known_args()
    options.counts = options.ranks or counts_up_to(len(os.sched_getaffinity(0)))
    if min(options.counts) < 2 or options.rounds < 1:
        parser.error("a comparison needs 2 ranks or more, and 1 round or more")
    if options.json and not options.json.resolve().parent.is_dir():
        parser.error(f"--json: {options.json.parent} is not a directory")
    if options.against and not (options.against / "python" / "rankwise").is_dir():
        parser.error(f"--against: {options.against} is not a build with the Python package")
    pin = [] if options.no_pin else ["--pin"]
    defaults = ["-C", ",".join(sweep.COLLECTIVES), "-e", "32M", "-f", "4", "-r", "rotate,0"]
    return options, [*defaults, *flags, *pin, "-c", "1"]


def python_path(directories: list[Path]) -> dict[str, str]:
    entries = [*map(str, directories), os.environ.get("PYTHONPATH", "")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, entries))}


def of_build(
    options: argparse.Namespace, library: str, build: Path, flags: list[str]
) -> tuple[Contender, Contender]:
    """Returns a build's contender for C++, which gets `flags`, and its contender for Python."""
    variables, ranks = python_path([build.resolve() / "python"]), f"--ranks={options.ranks}"
    cpp = Command([*comparison.RANKWISE, "bench", ranks, *flags], variables)
    python = Command([*comparison.RANKWISE, "run", ranks, comparison.SWEEP, "rankwise"], variables)
    return Contender(library, "shm", cpp), Contender(library, "shm", python)


def mpi_contenders(options: argparse.Namespace) -> Iterator[tuple[Contender, Contender]]:
    """Installs each MPI, and yields the contenders for C++ and Python on each of its transports."""
    directory = options.peers_dir.resolve()
    mpi4py = python_path([] if options.only == "cpp" else mpi_install.set_up_mpi4py(directory))
    script = [sys.executable, comparison.SWEEP, "mpi4py"]
    for name, title in mpi_install.TITLES.items():
        if options.mpi not in (None, name):
            continue
        if name == "mpich" and mpi_install.is_oversubscribed(options.ranks):
            print("Leaving out MPICH, which spins when ranks outnumber cores", file=sys.stderr)
            continue
        mpi = mpi_install.set_up(name, directory)
        binary = mpi_install.build(mpi, directory)
        launcher = mpi.launcher(options.ranks)
        transports = list(mpi_install.TRANSPORTS[name])
        for transport in transports[:1] if options.default_transports else transports:
            if not mpi.has(transport):
                print(f"Leaving out {transport}, which this {title} lacks", file=sys.stderr)
                continue
            if transport == "coll/sm" and mpi_install.is_oversubscribed(options.ranks):
                print("Leaving out coll/sm, which spins on a shared core", file=sys.stderr)
                continue
            variables = mpi.environment(options.ranks, transport)
            cpp = Command([*launcher, str(binary)], variables)
            try:
                comparison.run_sweep([cpp], ["-C", "barrier", "-n", "1"], options.timeout)
            except ProcessError as error:
                if transport == transports[0]:
                    raise
                print(f"Leaving out a transport that does not start: {error}", file=sys.stderr)
                continue
            python = Command([*launcher, *script], variables | mpi4py)
            yield Contender(title, transport, cpp), Contender(title, transport, python)


def measure(
    options: argparse.Namespace, contenders: Iterable[Contender], flags: list[str]
) -> dict[str, Any]:
    runs = []
    versions = {}
    for library, transport, command in comparison.take_turns(contenders, options.rounds):
        report = comparison.run_sweep([command], flags, options.timeout)
        versions[library] = report["library"]
        runs.append(ratios.Run(library, transport, report["results"]))
    return {"versions": versions, **ratios.summarise(runs)}


def compare(options: argparse.Namespace, flags: list[str], cells: Path) -> dict[str, Any]:
    """Returns each language's summary, for `options.ranks`."""
    # This first sweep finds bad flags before any set-up, and gives the Python loop its cells.
    ours, _ = of_build(options, ratios.OURS, options.build_dir, [])
    first = comparison.run_sweep([ours.command], flags, options.timeout)
    cells.write_text(json.dumps(first))
    in_python = any(map(sweep.can_repeat, first["results"]))
    if options.only == "python" and not in_python:
        names = ", ".join(sweep.COLLECTIVES)
        raise ProcessError(f"the Python loop has only {names}, of float32 sums")

    # --limits spins on a flag, which needs a core for each rank.
    limits = [] if options.against or mpi_install.is_oversubscribed(options.ranks) else ["--limits"]
    pairs = [of_build(options, ratios.OURS, options.build_dir, limits)]
    if options.against:
        pairs.append(of_build(options, "other", options.against, []))
    else:
        pairs += mpi_contenders(options)
    languages = {}
    if options.only != "python":
        contenders = [cpp for cpp, _ in pairs]
        if not options.against:
            contenders.insert(
                1, of_build(options, ratios.SHARED, options.build_dir, ["--shared"])[0]
            )
        languages["C++"] = measure(options, contenders, flags)
    if options.only != "cpp" and in_python:
        languages["Python"] = measure(options, [python for _, python in pairs], [str(cells)])
    return languages


@comparison.exit_on_error()
def main() -> None:
    options, flags = parse_arguments()
    machine = comparison.describe_machine()
    print(comparison.MACHINE.format(**machine))
    by_ranks = {}
    for count in options.counts:
        options.ranks = count
        with tempfile.TemporaryDirectory() as scratch:
            by_ranks[options.ranks] = compare(options, flags, Path(scratch, "cells.json"))
        print(f"{options.ranks} ranks, median of {options.rounds} rounds: {shlex.join(flags)}")
        for language, summary in by_ranks[options.ranks].items():
            print(f"\n{language}: {'; '.join(summary['versions'].values())}")
            print(*ratios.table(language, summary), sep="\n", flush=True)
        first, *further = ({"ranks": n, "languages": each} for n, each in by_ranks.items())
        if options.json:
            settings = {"machine": machine, "rounds": options.rounds, "flags": flags}
            outcome = {**settings, **first, "further_ranks": further}
            options.json.write_text(json.dumps(outcome) + "\n")
    for language in by_ranks[options.ranks] if further else ():
        summaries = {ranks: languages[language] for ranks, languages in by_ranks.items()}
        print(*ratios.table_by_ranks(language, summaries), sep="\n")


if __name__ == "__main__":
    main()
