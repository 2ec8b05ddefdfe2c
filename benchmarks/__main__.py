"""Run benchmarks by name, or all of them, and print their tables."""

import argparse
import platform
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks import (
    answers,
    chats,
    corpus,
    fine_tuning,
    forgetting,
    gpu,
    half,
    races,
    recipes,
    release,
    rewards,
    scaling,
    speed,
    suite,
)

ALL = [
    suite.suite,
    fine_tuning.minutes,
    speed.training,
    speed.memory,
    speed.fused_loss,
    races.against_defaults,
    races.other_model,
    chats.conversations,
    chats.preferences,
    chats.many_conversations,
    answers.answering,
    release.beside_release,
    release.longer_fit,
    half.half_answers,
    forgetting.replay,
    forgetting.one_sentence,
    forgetting.teacher,
    rewards.grpo,
    corpus.tokenizing,
    corpus.large_corpora,
    corpus.splitting,
    recipes.wikitext,
    recipes.nanogpt,
    scaling.sampled_softmax,
    scaling.four_bits,
    scaling.host_memory,
    scaling.sharding,
]
ON_A_GPU = [gpu.gpu_races, gpu.card_memory, speed.large_batches]


def main() -> None:
    named = {benchmark.__name__: benchmark for benchmark in ALL + ON_A_GPU}
    listing = "\n".join(f"  {name:18} {benchmark.__doc__}" for name, benchmark in named.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks", epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "data",
        type=Path,
        help="a folder with tinyshakespeare.txt, and the rest that docs/performance.md lists",
    )
    parser.add_argument("names", nargs="*", help="default: all")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each contender in the timed benchmarks")
    args = parser.parse_intermixed_args()
    if unknown := set(args.names) - set(named):
        parser.error(f"no benchmark named {', '.join(unknown)}")
    needs_gpu = [] if torch.cuda.is_available() else [benchmark.__name__ for benchmark in ON_A_GPU]
    if impossible := set(args.names) & set(needs_gpu):
        parser.error(f"torch sees no GPU for {', '.join(impossible)}")
    print(platform.platform(), *(f"{name} {version(name)}" for name in ("torch", "transformers", "fastai")), sep=", ")
    for name in args.names or [name for name in named if name not in needs_gpu]:
        print(f"\n## {name}: {named[name].__doc__}\n", flush=True)
        named[name](str(args.data.resolve()), args.repeats)


if __name__ == "__main__":
    main()
