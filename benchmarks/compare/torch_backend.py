"""Compares the backends "rankwise" and "gloo" of torch.distributed, in turns, at 2 ranks.

It times single calls, and then the examples. It runs in a network namespace, and so needs root:
torch's store listens on every interface.
"""

import argparse
import importlib
import json
import re
import statistics
import tempfile
from pathlib import Path

import comparison
import network
import ratios
from comparison import ROOT
from processes import Command, ProcessError, run

_RUN = [*comparison.RANKWISE, "run", "-n", "2"]
_BACKENDS = {ratios.OURS: "rankwise", network.TORCH: "gloo"}
_VARIABLES = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}


def fetch_gpt2() -> str:
    """Returns the folder of distilgpt2."""
    files = ["model.safetensors", "*config.json", "tokenizer.json", "vocab.json", "merges.txt"]
    hub = importlib.import_module("huggingface_hub")
    cache = ROOT / "build" / "huggingface" / "hub"
    return str(
        hub.snapshot_download("distilbert/distilgpt2", allow_patterns=files, cache_dir=cache)
    )


def figure_of(command: list[str], label: str) -> float:
    output = run(Command(command, _VARIABLES))
    figure = re.search(rf"^{label}: ([\d.]+)", output, re.MULTILINE)
    accuracy = re.search(r"^Test accuracy: ([\d.]+)", output, re.MULTILINE)
    if figure is None or (accuracy and float(accuracy[1]) < 95):
        raise ProcessError(f"{' '.join(command)} failed:\n{output}")
    return float(figure[1])


def compare(rounds: int, largest: int, with_examples: bool, cells: Path) -> None:
    cells.write_text(json.dumps(network.plan(2, largest, step=2)))
    examples = {}
    if with_examples:
        gpt2 = [str(ROOT / "examples/torch_gpt2.py"), "--check", "--model", fetch_gpt2()]
        examples["distilgpt2, tokens a second"] = gpt2, "Speed"
        examples["DDP, ms a step"] = [str(ROOT / "examples/torch_ddp.py")], "Step time"
    results: network.Results = {name: {} for name in _BACKENDS}
    figures: dict[str, dict[str, list[float]]] = {title: {} for title in examples}
    with comparison.isolated_host():
        for name in comparison.take_turns(_BACKENDS, rounds):
            library = "torch" if name == network.TORCH else "torch-rankwise"
            sweep = Command([*_RUN, comparison.SWEEP, library], _VARIABLES)
            report = comparison.run_sweep([sweep], [str(cells)], 900)
            network.collect(results[name], report)
            for title, (program, label) in examples.items():
                figure = figure_of([*_RUN, *program, "--backend", _BACKENDS[name]], label)
                figures[title].setdefault(name, []).append(figure)

    print(f"{report['library'].split(' (')[0]}, median of {rounds} rounds")
    print(*network.table(results, False), sep="\n")
    for title, by_name in figures.items():
        print(f"\n{title}: median (least to most)")
        for name, each in by_name.items():
            print(f"  {name:12}{statistics.median(each):8.2f} ({min(each):.2f} to {max(each):.2f})")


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
    with tempfile.TemporaryDirectory() as scratch:
        compare(
            options.rounds, options.largest, not options.no_examples, Path(scratch, "cells.json")
        )


if __name__ == "__main__":
    main()
