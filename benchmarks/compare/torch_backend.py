"""Compares the backends "rankwise" and "gloo" of torch.distributed, in turns, at 2 ranks.

It times single calls, and then the examples. It runs in a network namespace, and so needs root:
torch's store listens on every interface.
"""

import argparse
import importlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import hosts
import network
import one_host
import ratios

_ROOT = Path(__file__).resolve().parents[2]
_RUN = [sys.executable, "-m", "rankwise", "run", "-n", "2"]
_BACKENDS = {ratios.OURS: "rankwise", network.TORCH: "gloo"}
_VARIABLES = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}


def fetch_gpt2() -> str:
    """Returns the folder of distilgpt2."""
    files = ["model.safetensors", "*config.json", "tokenizer.json", "vocab.json", "merges.txt"]
    hub = importlib.import_module("huggingface_hub")
    cache = _ROOT / "build" / "huggingface" / "hub"
    return str(
        hub.snapshot_download("distilbert/distilgpt2", allow_patterns=files, cache_dir=cache)
    )


def figure_of(command: list[str], label: str) -> float:
    job = subprocess.run(command, env=os.environ | _VARIABLES, capture_output=True, text=True)
    figure = re.search(rf"^{label}: ([\d.]+)", job.stdout, re.MULTILINE)
    accuracy = re.search(r"^Test accuracy: ([\d.]+)", job.stdout, re.MULTILINE)
    if job.returncode != 0 or figure is None or (accuracy and float(accuracy[1]) < 95):
        raise one_host.RunError(f"{' '.join(command)} failed:\n{job.stdout}{job.stderr}")
    return float(figure[1])


def take_turns(rounds: int, largest: int, with_examples: bool, scratch: Path) -> None:
    (scratch / "cells.json").write_text(json.dumps(network.plan(2, largest, step=2)))
    examples = {}
    if with_examples:
        gpt2 = [str(_ROOT / "examples/torch_gpt2.py"), "--check", "--model", fetch_gpt2()]
        examples["distilgpt2, tokens a second"] = gpt2, "Speed"
        examples["DDP, ms a step"] = [str(_ROOT / "examples/torch_ddp.py")], "Step time"
    results: network.Results = {name: {} for name in _BACKENDS}
    figures: dict[str, dict[str, list[float]]] = {title: {} for title in examples}
    with hosts.Network(1) as made:
        made.hosts[0].know({"localhost": "::ffff:127.0.0.1"})
        run = [*made.hosts[0].prefix(), *_RUN]
        for number in range(rounds):
            for name in reversed(_BACKENDS) if number % 2 else _BACKENDS:
                print(f"round {number + 1} of {rounds}: {name}", file=sys.stderr)
                library = "torch" if name == network.TORCH else "torch-rankwise"
                sweep = [*run, str(_ROOT / "benchmarks/compare/sweep.py"), library]
                report = network.run_sweep([(sweep, _VARIABLES)], scratch, 900)
                network.collect(results[name], report)
                for title, (program, label) in examples.items():
                    figure = figure_of([*run, *program, "--backend", _BACKENDS[name]], label)
                    figures[title].setdefault(name, []).append(figure)

    print(f"{report['library'].split(' (')[0]}, median of {rounds} rounds")
    print(*network.table(results, False), sep="\n")
    for title, by_name in figures.items():
        print(f"\n{title}: median (least to most)")
        for name, each in by_name.items():
            print(f"  {name:12}{statistics.median(each):8.2f} ({min(each):.2f} to {max(each):.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--rounds", type=int, default=5, help="default: 5")
    add("--largest", type=int, default=16 << 20, metavar="BYTES", help="default: 16 MiB")
    add("--no-examples", action="store_true", help="only single calls")
    options = parser.parse_args()
    if options.rounds < 1 or options.largest < 8:
        parser.error("a comparison needs 1 round or more, and 8 bytes or more")
    machine = one_host.describe_machine()
    print("{cpu}, {cores} cores, Linux {kernel}, load {load:.1f} at the start".format(**machine))
    try:
        with tempfile.TemporaryDirectory() as scratch:
            take_turns(options.rounds, options.largest, not options.no_examples, Path(scratch))
    except (one_host.RunError, OSError) as error:
        raise SystemExit(f"torch_backend.py: {error}") from error


if __name__ == "__main__":
    main()
