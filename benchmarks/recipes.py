"""Recipes with a figure to expect."""

from pathlib import Path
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


def bpe(data: str, repeats: int) -> None:
    "a BPE of 1,024 and a tiny GPT-2 from scratch; expect under 2.6 bits per byte"
    _show(
        {"BPE": run("recipe_jobs.from_scratch", data=data, kind="bpe", steps=1000)},
        "loss",
        "bits_per_byte",
        "seconds",
        "sample",
    )


def gru(data: str, repeats: int) -> None:
    "a GRU on lines of Shakespeare, beside a plain loop; expect loss 1.67 or lower"
    _show({who: run(f"recipe_jobs.gru_{who}", data=data) for who in ("fastlm", "loop")}, "loss", "accuracy", "seconds")


def new_language(data: str, repeats: int) -> None:
    "distilgpt2 moved to Portuguese from three starts; expect 2.35 bits per byte or lower from the pieces"
    folder = str(Path(data, "eca-de-queiros"))
    _show(
        {
            start: run("recipe_jobs.new_language", folder=folder, start=start)
            for start in ("english", "mean row", "pieces")
        },
        "steps",
        "before",
        "after",
        "seconds",
    )
