"""The command line of `rankwise run`."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rankwise import _environment as env
from rankwise import _native
from rankwise._cli.common import rank_count, seconds, whole_number
from rankwise._launch import cpus, external_command
from rankwise._launch.errors import CommandError
from rankwise._launch.job_spec import DEFAULT_GRACE, DEFAULT_JOIN_TIMEOUT, DEFAULT_LEAVE_GRACE


def parse(arguments: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Returns the values of the flags that were given, and PROGRAM with its arguments."""
    parser = argparse.ArgumentParser(
        prog="rankwise run",
        usage="%(prog)s -n N [OPTIONS] [-m] PROGRAM [ARGS ...]",
        description="Runs N copies of a program as the ranks of one job. If one fails, stops the "
        "others and exits with its code. A flag may have underscores for its inner hyphens. "
        "torchrun's PET_* variables stand in for flags that are not given.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    _add_arguments(parser)
    options, unknown = parser.parse_known_args([_respelled(word) for word in arguments])
    if any(word.startswith("--rdzv") for word in unknown):
        parser.error("there is no --rdzv-*; give --master-addr, --master-port and --node-rank")
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    # The program's own words must not be respelled, so they come from the original list.
    words = arguments[len(arguments) - len(vars(options).pop("words", [])) :]
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        parser.error("give a PROGRAM to run")
    given = vars(options)
    # A launcher that one of our ranks has started is no node of the platform's job.
    if given.get("launcher", "local") in ("local", "torchrun") and not env.STORE.read():
        given = _from_torchrun_variables(given) | given
    if "ranks" not in given:
        parser.error("the following argument is required: -n N, the number of ranks on this node")
    return given, words


def _from_torchrun_variables(given: dict[str, Any]) -> dict[str, Any]:
    """Reads the PET_* variables of the flags that were not given, as Kubeflow sets them."""
    flags: dict[str, tuple[str, Callable[[str], Any]]] = {
        "ranks": ("--nproc-per-node", _ranks),
        "max_restarts": ("--max-restarts", whole_number(0)),
        "log_dir": ("--log-dir", Path),
        "local_ranks_filter": ("--local-ranks-filter", _ranges),
    }
    if not given.get("standalone") and given.get("nnodes") != (1, 1):
        flags |= {
            "nnodes": ("--nnodes", _nodes),
            "node_rank": ("--node-rank", whole_number(0)),
            "master_addr": ("--master-addr", _host),
            "master_port": ("--master-port", whole_number(0, 65535)),
        }
    found = {}
    for name, (flag, convert) in flags.items():
        variable = env.for_torchrun(flag)
        if name not in given and (text := variable.read()):
            try:
                found[name] = convert(text)
            except argparse.ArgumentTypeError as error:
                raise CommandError(f"{variable}={text}: {error}", 2) from error
    return found


def _respelled(word: str) -> str:
    if re.match(r"-\d+\s*,", word):  # argparse would take a mesh such as -4,2 for a flag.
        return f" {word}"
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words",
        metavar="PROGRAM [ARGS ...]",
        nargs=argparse.REMAINDER,
        help="a Python script or any executable, and its arguments",
    )
    add = parser.add_argument_group("the job").add_argument
    add(
        *("-n", "--ranks", "--nproc-per-node"),
        metavar="N",
        type=_ranks,
        help="the ranks on each node: a number, or one per `cpu`, per `gpu`, or `auto` for either",
    )
    add("-m", "--module", action="store_true", help="PROGRAM is a Python module")
    add("--mesh", help="the shape that rw.Mesh() gets, such as dp=4,pp=2 or 2,-4")
    add(
        "--drive",
        metavar="NAME",
        help="only the first rank along that dimension of the mesh runs the program, and the "
        "others serve its Session.attach()",
    )
    add("--bind", action="store_true", help="pin each rank to its share of the allowed CPUs")
    add(
        "--replace-gloo",
        action="store_true",
        help='give PyTorch programs rankwise wherever they ask for the backend "gloo"',
    )
    add(
        "--launcher",
        type=lambda text: text.strip().lower(),
        choices=["local", *external_command.TOOLS],
        help="what starts the ranks (default: local, this command itself)",
    )
    add("--dry-run", action="store_true", help="only print the command")
    add("--standalone", "--no-python", action="store_true", help=argparse.SUPPRESS)

    add = parser.add_argument_group("several nodes, each of which runs this command").add_argument
    add(
        "--nnodes",
        metavar="K",
        type=_nodes,
        help="their number, or MIN:MAX to let nodes leave and arrive while the job runs",
    )
    add(
        "--node-rank",
        metavar="I",
        type=whole_number(0),
        help="this one's, 0 to K-1; optional with MIN:MAX",
    )
    add(
        "--master-addr",
        metavar="HOST",
        type=_host,
        help="node 0's name or address. A node that arrives later may name any host of the job",
    )
    add("--master-port", metavar="PORT", type=whole_number(0, 65535), help="a free port on node 0")
    add(
        "--join-timeout",
        metavar="SECONDS",
        type=seconds,
        help=f"how long the nodes wait for each other (default: {DEFAULT_JOIN_TIMEOUT:g})",
    )

    add = parser.add_argument_group("failures").add_argument
    add("--max-restarts", metavar="R", type=whole_number(0), help="restart up to R times")
    add(
        "--respawn",
        metavar="N",
        type=whole_number(0),
        help="replace up to N failed ranks on each node, while the others run on",
    )
    add(
        "--min-ranks",
        metavar="M",
        type=whole_number(1),
        help="let the job go on, and succeed, while M ranks have not failed (default: all)",
    )
    add(
        "--grace",
        metavar="SECONDS",
        type=seconds,
        help=f"how long a rank has to stop before SIGKILL (default: {DEFAULT_GRACE:g}, and "
        f"{DEFAULT_LEAVE_GRACE:g} on a node that SIGTERM takes out of a job of MIN:MAX nodes)",
    )

    add = parser.add_argument_group("input and output").add_argument
    add(
        "--stdin-rank",
        metavar="R",
        type=whole_number(0),
        help="the rank that gets standard input, as for a debugger (default: 0)",
    )
    add(
        "--prefix",
        action=argparse.BooleanOptionalAction,
        help="put the rank before each line (default: not on a standard output that is a pipe or "
        "file of its own)",
    )
    add("--show-ranks", metavar="LIST", type=_ranges, help="show only these ranks, such as 0,4-7")
    add("--local-ranks-filter", metavar="LIST", type=_ranges, help="the same by local rank")
    add("--log-dir", metavar="DIR", type=Path, help="also append to DIR/rank-N.log")


def _ranks(text: str) -> int:
    kind = text.strip().lower()
    if kind not in ("auto", "cpu", "gpu"):
        return rank_count(text)
    gpus = 0 if kind == "cpu" else _native.count_gpus()
    if kind == "gpu" and gpus == 0:
        raise argparse.ArgumentTypeError("there is no usable GPU; `rankwise doctor` says why")
    return gpus or cpus.usable()


def _nodes(text: str) -> tuple[int, int]:
    """Returns the least and the most."""
    first, colon, second = text.partition(":")
    least, most = map(whole_number(1), (first, second if colon else first))
    if least > most:
        raise argparse.ArgumentTypeError(f"in MIN:MAX, MIN cannot be more than MAX, as in {text!r}")
    return least, most


def _host(text: str) -> str:
    hosts = [part.strip().strip("[]") for part in text.split(",")]
    if any(len(host.split()) != 1 or host.count(":") == 1 for host in hosts):
        raise argparse.ArgumentTypeError(f"expected a name or address with no port, not {text!r}")
    return ",".join(hosts)


def _ranges(text: str) -> list[range]:
    ranges = []
    for part in text.strip().strip(",").split(","):
        run = re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", part)
        if run is None or int(run[1]) > int(run[2] or run[1]):
            raise argparse.ArgumentTypeError(f"expected ranks such as 0,4-7, not {text!r}")
        ranges.append(range(int(run[1]), int(run[2] or run[1]) + 1))
    return ranges
