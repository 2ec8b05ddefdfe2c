"""Run benchmarks by name, or all of them, and print their tables."""

import argparse
import platform
from importlib.metadata import version
from pathlib import Path

from benchmarks import (
    answers,
    chats,
    corpus,
    fine_tuning,
    forgetting,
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
    speed.large_batches,
    speed.memory,
    speed.fused_loss,
    races.against_defaults,
    races.other_model,
    chats.conversations,
    chats.preferences,
    chats.many_conversations,
    answers.answering,
    release.beside_release,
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


def main() -> None:
    named = {benchmark.__name__: benchmark for benchmark in ALL}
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
    print(platform.platform(), *(f"{name} {version(name)}" for name in ("torch", "transformers", "fastai")), sep=", ")
    for name in args.names or named:
        print(f"\n## {name}: {named[name].__doc__}\n", flush=True)
        named[name](str(args.data.resolve()), args.repeats)


if __name__ == "__main__":
    main()
