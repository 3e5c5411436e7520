"""Serves distilgpt2, sharded over a Session's workers, and prints its text as it comes.

    pip install huggingface_hub safetensors tokenizers
    python examples/sharded_gpt2.py -n 2 "The best thing about the sea is"

Each worker holds some of every layer's attention heads and hidden units, in NumPy. With no prompt
among the arguments, it answers each line of its input.
"""

import argparse
import importlib
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer, decoders

import rankwise as rw

Floats = NDArray[Any]
Weights = dict[str, Floats]

LAYERS, HEADS, HEAD_WIDTH, POSITIONS = 6, 12, 64, 1024


def shard(weights: Weights, worker: int, workers: int) -> Weights:
    def part(name: str, x: Floats) -> Floats:
        if "c_attn" in name:  # Queries, keys and values lie side by side.
            x = x.reshape(*x.shape[:-1], 3, workers, -1)[..., worker, :]
            return x.reshape(*x.shape[:-2], -1)
        if "c_fc" in name:
            return np.split(x, workers, axis=-1)[worker]
        return np.split(x, workers)[worker] if name.endswith("c_proj.weight") else x

    return {name.removeprefix("transformer."): part(name, x) for name, x in weights.items()}


def normalise(w: Weights, name: str, x: Floats) -> Floats:
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return np.asarray(x * w[f"{name}.weight"] + w[f"{name}.bias"])


def spread(w: Weights, name: str, x: Floats) -> Floats:
    """From the whole width to this worker's share."""
    return np.asarray(x @ w[f"{name}.weight"] + w[f"{name}.bias"])


def combine(w: Weights, name: str, x: Floats) -> Floats:
    """From the workers' shares to the whole width."""
    return np.asarray(rw.all_reduce(x @ w[f"{name}.weight"]) + w[f"{name}.bias"])


def attend(x: Floats, memory: list[Floats]) -> Floats:
    """`memory` has the keys and values of the tokens before, and gets those of these."""
    heads = x.reshape(len(x), 3, -1, HEAD_WIDTH).transpose(1, 2, 0, 3)
    memory[:] = [np.concatenate([*memory, heads[1:]], axis=2)]
    keys, values = memory[0]
    scores = heads[0] @ keys.swapaxes(1, 2) / HEAD_WIDTH**0.5
    known = keys.shape[1]
    scores[:, ~np.tri(len(x), known, known - len(x), dtype=bool)] = -np.inf
    odds = np.exp(scores - scores.max(-1, keepdims=True))
    mixed: Floats = odds / odds.sum(-1, keepdims=True) @ values
    return mixed.swapaxes(0, 1).reshape(len(x), -1)


def generate(w: Weights, tokens: list[int], count: int) -> None:
    """The task. Worker 0 streams each token to the controller."""
    me = rw.worker()
    memories: list[list[Floats]] = [[] for _ in range(LAYERS)]
    words = np.array_split(np.arange(len(w["wte.weight"])), me.group.size)[me.id]
    position = 0
    for _ in range(count):
        x = w["wte.weight"][tokens] + w["wpe.weight"][position : position + len(tokens)]
        for layer, memory in enumerate(memories):
            at = f"h.{layer}"
            y = attend(spread(w, f"{at}.attn.c_attn", normalise(w, f"{at}.ln_1", x)), memory)
            x = x + combine(w, f"{at}.attn.c_proj", y)
            y = spread(w, f"{at}.mlp.c_fc", normalise(w, f"{at}.ln_2", x))
            y = 0.5 * y * (1 + np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y * y * y)))
            x = x + combine(w, f"{at}.mlp.c_proj", y)
        scores = w["wte.weight"][words[0] : words[-1] + 1] @ normalise(w, "ln_f", x[-1])
        position += len(tokens)
        tokens = [int(np.concatenate(rw.all_gather_v(scores)).argmax())]
        if me.id == 0:
            me.send(tokens[0])


def serve(folder: Path, workers: int, prompts: Iterable[str], count: int) -> None:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    stream = decoders.DecodeStream(skip_special_tokens=False)

    def show(token: int) -> None:
        print(stream.step(tokenizer, token) or "", end="", flush=True)

    with rw.Session.processes(workers, on_message=show) as session:
        weights = load_file(folder / "model.safetensors")
        model = session.scatter([shard(weights, worker, workers) for worker in range(workers)])
        del weights
        for prompt in filter(None, map(str.strip, prompts)):
            tokens = tokenizer.encode(prompt).ids
            if len(tokens) + count > POSITIONS:
                print(f"{len(tokens)} + {count} tokens are over {POSITIONS}", file=sys.stderr)
                continue
            stream = decoders.DecodeStream(skip_special_tokens=False)
            print(prompt, end="", flush=True)
            session.submit_sync(generate, model, tokens, count)
            print()


def main() -> None:
    parser = argparse.ArgumentParser(description="Serves distilgpt2 from several processes.")
    parser.add_argument("prompts", metavar="PROMPT", nargs="*")
    divisors = [n for n in range(1, HEADS + 1) if HEADS % n == 0]
    parser.add_argument("-n", "--workers", type=int, choices=divisors, default=2, help="default: 2")
    parser.add_argument("--tokens", type=int, default=30, help="for each prompt (default: 30)")
    parser.add_argument("--model", metavar="DIR", help="distilgpt2's files (default: download)")
    options = parser.parse_args()
    folder = options.model or importlib.import_module("huggingface_hub").snapshot_download(
        "distilbert/distilgpt2", allow_patterns=["model.safetensors", "tokenizer.json"]
    )
    serve(Path(folder), options.workers, options.prompts or sys.stdin, options.tokens)


if __name__ == "__main__":
    main()
