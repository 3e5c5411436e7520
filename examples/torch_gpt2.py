"""Generates text with a pretrained GPT-2 whose every layer is split among the ranks.

    rankwise run -n 2 examples/torch_gpt2.py --check

It needs transformers, and downloads distilgpt2 (350 MB, Apache 2.0, by Hugging Face). Each rank
keeps some of the attention heads, of the hidden units and of the vocabulary. A token takes two
all_reduces for each block, and one all_gather.
"""

import argparse
import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer


def share(whole: Tensor, dim: int) -> Tensor:
    return whole.data.chunk(dist.get_world_size(), dim)[dist.get_rank()].contiguous()


def split_outputs(layer: Any, parts: int = 1) -> None:
    """Each of its `parts`, such as queries, keys and values, is split alike."""
    for weights in (layer.weight, layer.bias):
        weights.data = torch.cat([share(part, -1) for part in weights.chunk(parts, -1)], -1)
    layer.nf = len(layer.bias)


def split_inputs(layer: Any) -> None:
    """Then its output is a partial sum, of which only one may have the bias."""
    layer.weight.data = share(layer.weight, 0)
    layer.bias.data *= dist.get_rank() == 0
    layer.register_forward_hook(lambda _layer, _inputs, output: dist.all_reduce(output))


def split_vocabulary(model: Any) -> None:
    words, size = len(model.lm_head.weight), dist.get_world_size()
    padded = nn.functional.pad(model.lm_head.weight, (0, 0, 0, -words % size))
    model.lm_head.weight = nn.Parameter(share(padded, 0).clone())

    def gather(_layer: nn.Module, _inputs: Sequence[Tensor], scores: Tensor) -> Tensor:
        dist.all_gather(parts := [torch.empty_like(scores) for _ in range(size)], scores)
        return torch.cat(parts, -1)[..., :words]

    model.lm_head.register_forward_hook(gather)


def split(model: Any) -> None:
    for block in model.transformer.h:
        split_outputs(block.attn.c_attn, parts=3)
        block.attn.split_size //= dist.get_world_size()
        split_inputs(block.attn.c_proj)
        split_outputs(block.mlp.c_fc)
        split_inputs(block.mlp.c_proj)
    split_vocabulary(model)


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs GPT-2 with tensor parallelism.")
    parser.add_argument("prompt", nargs="?", default="The first thing that a new programmer learns")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=64, help="default: 64")
    parser.add_argument("--backend", default="rankwise", help="default: rankwise")
    parser.add_argument("--check", action="store_true", help="compare with the unsplit model")
    options = parser.parse_args()

    dist.init_process_group(options.backend)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model).eval().requires_grad_(False)
    if model.config.model_type != "gpt2" or model.config.n_head % dist.get_world_size():
        parser.error("it needs a GPT-2, and a number of ranks that divides its attention heads")
    prompt = tokenizer(options.prompt, return_tensors="pt")

    def generate(tokens: int) -> Tensor:
        length = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        rules = {"do_sample": False, "no_repeat_ngram_size": 3}
        return model.generate(**prompt, **length, **rules, pad_token_id=tokenizer.eos_token_id)[0]

    expected = generate(options.tokens) if options.check else None
    split(model)
    generate(2)  # The first call also sets things up.
    start = time.perf_counter()
    tokens = generate(options.tokens)
    speed = options.tokens / (time.perf_counter() - start)

    if expected is not None and not torch.equal(tokens, expected):
        raise SystemExit(f"One process gives other tokens: {tokenizer.decode(expected)}")
    if dist.get_rank() == 0:
        print(tokenizer.decode(tokens))
        print(f"Speed: {speed:.1f} tokens a second on {options.backend}")
        if options.check:
            print(f"All {options.tokens} tokens are those of one process.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
