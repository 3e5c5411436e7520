"""Compares the backends "rankwise" and "gloo" of torch.distributed, in turns, at 2 ranks.

It times small calls beside a backend that does nothing, and then single calls and the examples, on
one host and on two. The hosts are network namespaces, so it needs root.
"""

import argparse
import importlib
import json
import re
import statistics
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import comparison
import hosts
import network
import ratios
from comparison import ROOT
from processes import Command, ProcessError, rank_variables, run

Examples = dict[str, tuple[list[str], str]]
"""By title: the program, and the label of its figure."""

_OVERHEAD = str(Path(__file__).resolve().with_name("torch_overhead.py"))
_BACKENDS = {ratios.OURS: "rankwise", network.TORCH: "gloo"}
_VARIABLES = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}


def fetch_gpt2() -> str:
    """Returns the folder of distilgpt2."""
    files = ["model.safetensors", "*config.json", "tokenizer.json", "vocab.json", "merges.txt"]
    hub = importlib.import_module("huggingface_hub")
    cache = ROOT / "build" / "huggingface" / "hub"
    return str(
        hub.snapshot_download("distilbert/distilgpt2", allow_patterns=files, cache_dir=cache)
    )


def ranks_on(places: list[hosts.Host], program: list[str]) -> Iterator[Command]:
    address = "127.0.0.1" if places[0] is places[1] else places[0].address
    for rank, host in enumerate(places):
        variables = rank_variables(rank, len(places), address, 29500) | _VARIABLES
        variables["GLOO_SOCKET_IFNAME"] = "lo" if places[0] is places[1] else "eth0"
        yield Command([*host.prefix(), sys.executable, *program], variables)


def figure_of(commands: Iterable[Command], label: str) -> float:
    output = run(*commands)
    figure = re.search(rf"^{label}: ([\d.]+)", output, re.MULTILINE)
    accuracy = re.search(r"^Test accuracy: ([\d.]+)", output, re.MULTILINE)
    if figure is None or (accuracy and float(accuracy[1]) < 95):
        raise ProcessError(f"an example failed:\n{output}")
    return float(figure[1])


def list_examples() -> Examples:
    gpt2 = [str(ROOT / "examples/torch_gpt2.py"), "--check", "--model", fetch_gpt2()]
    training = str(ROOT / "examples/torch_ddp.py")
    return {
        "distilgpt2, tokens a second": (gpt2, "Speed"),
        "DDP, ms a step": ([training], "Step time"),
        "FSDP2, ms a step": ([training, "--fsdp"], "Step time"),
    }


def compare(places: list[hosts.Host], rounds: int, examples: Examples, cells: Path) -> None:
    results: network.Results = {name: {} for name in _BACKENDS}
    figures: dict[str, dict[str, list[float]]] = {title: {} for title in examples}
    for name in comparison.take_turns(_BACKENDS, rounds):
        library = "torch" if name == network.TORCH else "torch-rankwise"
        sweep = ranks_on(places, [comparison.SWEEP, library])
        report = comparison.run_sweep(sweep, [str(cells)], 900)
        network.collect(results[name], report)
        for title, (program, label) in examples.items():
            commands = ranks_on(places, [*program, "--backend", _BACKENDS[name]])
            figures[title].setdefault(name, []).append(figure_of(commands, label))

    where = "One host" if places[0] is places[1] else "Two hosts"
    print(f"\n{where}, {report['library'].split(' (')[0]}, median of {rounds} rounds")
    print(*network.table(results, False), sep="\n")
    for title, by_name in figures.items():
        print(f"\n{title}: median (least to most)")
        for name, each in by_name.items():
            print(f"  {name:12}{statistics.median(each):8.2f} ({min(each):.2f} to {max(each):.2f})")
    sys.stdout.flush()


@comparison.exit_on_error()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--rounds", type=int, default=5, help="default: 5")
    add("--largest", type=int, default=16 << 20, metavar="BYTES", help="default: 16 MiB")
    add("--no-examples", action="store_true", help="only single calls")
    options = parser.parse_args()
    if options.rounds < 1 or options.largest < 8:
        parser.error("a comparison needs 1 round or more, and 8 bytes or more")
    print(comparison.MACHINE.format(**comparison.describe_machine()))
    examples = {} if options.no_examples else list_examples()
    with tempfile.TemporaryDirectory() as scratch, hosts.Network(2) as made:
        cells = Path(scratch, "cells.json")
        cells.write_text(json.dumps(network.plan(2, options.largest, step=2)))
        first, second = made.hosts
        print(run(*ranks_on([first, first], [_OVERHEAD])), flush=True)
        for places in ([first, first], [first, second]):
            compare(places, options.rounds, examples, cells)


if __name__ == "__main__":
    main()
