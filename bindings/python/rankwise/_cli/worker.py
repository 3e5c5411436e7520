"""The command line of `rankwise worker`, which runs a node's workers for a Session.

The command exits with 0 when the Session shuts down, and with 1 if it lost the controller, or a
worker that was not replaced. It takes the same signals as `rankwise run`, but one that ends it
kills its workers at once. The controller also opens a port for the workers' store, and one more
once it has replaced a worker. Each worker opens its own.
"""

import argparse

from rankwise._cli.common import rank_count, seconds, whole_number
from rankwise._launch.job_spec import DEFAULT_JOIN_TIMEOUT
from rankwise._launch.rendezvous import ANY_NODE
from rankwise._session.node_agent import NodeAgent


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="rankwise worker",
        description="Runs workers for a program that has called Session.listen, until it shuts "
        "down. It needs the controller's RANKWISE_TOKEN or key file.",
    )
    add = parser.add_argument
    add("controller", metavar="HOST:PORT", type=_endpoint, help="where it listens")
    add(
        *("-n", "--workers"),
        metavar="N",
        type=rank_count,
        help="their number, which must be its workers_per_node (default: that)",
    )
    add(
        *("--node-rank", "--node_rank"),
        metavar="I",
        type=whole_number(0),
        default=ANY_NODE,
        help="this node's position, from 1 (default: the first that no node asks for)",
    )
    add(
        "--join-timeout",
        metavar="SECONDS",
        type=seconds,
        default=DEFAULT_JOIN_TIMEOUT,
        help="how long it waits for the controller to appear (default: %(default)g)",
    )
    add("--quiet", action="store_true", help="do not report joining and losses")
    options = parser.parse_args(arguments)
    host, port = options.controller
    agent = NodeAgent(host, port, options.node_rank, options.workers or 0, options.join_timeout)
    return agent.run(options.quiet)


def _endpoint(text: str) -> tuple[str, int]:
    host, _, port = (part.strip() for part in text.rpartition(":"))
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise argparse.ArgumentTypeError(f"expected HOST:PORT, such as node-a:29600, not {text!r}")
    return host, int(port)
