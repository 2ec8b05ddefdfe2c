"""Recipes with a figure to expect."""

from typing import Any

from benchmarks.harness import run, table


def _show(results: dict[str, dict[str, Any]], *keys: str) -> None:
    table(["", *keys], [[name, *(result[key] for key in keys)] for name, result in results.items()])


def wikitext(data: str, repeats: int) -> None:
    "gpt2 on WikiText-2 at seq_len 1024; expect perplexity 29.944 over 287,643 tokens"
    _show({"gpt2": run("recipe_jobs.wikitext", data=data)}, "perplexity", "n_tokens", "seconds")


def nanogpt(data: str, repeats: int) -> None:
    "nanoGPT's CPU recipe, published at loss 1.88; expect 1.80 or lower"
    _show(
        {"characters": run("recipe_jobs.from_scratch", data=data, kind="char", steps=2000)}, "loss", "seconds", "sample"
    )
