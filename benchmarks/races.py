"""Time to a loss: the peer runs for a set number of steps, and fastlm for as few as end as low."""

import itertools
from bisect import bisect_left
from dataclasses import dataclass
from functools import cache

from benchmarks.harness import Result, run, table

CORPORA = "shakespeare", "portuguese", "instructions"
LENGTHS = 8, 12, 16, 20, 24, 28, 32, 40


@cache
def _base_words(model: str) -> Result:
    return run("race_jobs.base_words", model=model)


@dataclass
class Runner:
    "fastlm or the peer, on one corpus with one seed. It keeps the result of each length that it has run."

    who: str
    data: str
    corpus: str
    seed: int
    model: str = "distilgpt2"

    def __post_init__(self) -> None:
        self.results: dict[int, Result] = {}

    def after(self, steps: int) -> Result:
        if steps not in self.results:
            base = _base_words(self.model)
            settings = {key: value for key, value in vars(self).items() if key != "results"}
            result = run("race_jobs.fit", steps=steps, words=base["words"], **settings)
            self.results[steps] = result | {"forgetting": result["words_loss"] - base["loss"]}
        return self.results[steps]


def _race(ours: Runner, peer: Runner, peer_steps: int) -> None:
    "Find the shortest of LENGTHS that ends as low as the peer, and print every run."
    goal = peer.after(peer_steps)
    bisect_left(LENGTHS, True, key=lambda steps: ours.after(steps)["loss"] <= goal["loss"])
    keys = ["seconds", "loss", "forgetting"]
    rows = [["the peer", peer_steps, *(goal[key] for key in keys), ""]]
    for steps, result in sorted(ours.results.items()):
        sooner = f"{goal['seconds'] / result['seconds']:.2f}" if result["loss"] <= goal["loss"] else ""
        rows.append(["fastlm", steps, *(result[key] for key in keys), sooner])
    table([f"{ours.corpus}, seed {ours.seed}", "steps", *keys, "times sooner"], rows)


def against_defaults(data: str, repeats: int) -> None:
    "defaults against 40 steps of Trainer's defaults, a seed a turn"
    for corpus, seed in itertools.product(CORPORA, range(repeats)):
        _race(Runner("fastlm", data, corpus, seed), Runner("peer", data, corpus, seed), 40)


def other_model(data: str, repeats: int) -> None:
    "the same on SmolLM2-135M, against 24 steps and with one seed"
    for corpus in ("shakespeare", "instructions"):
        ours, peer = (Runner(who, data, corpus, 0, model="HuggingFaceTB/SmolLM2-135M") for who in ("fastlm", "peer"))
        _race(ours, peer, 24)
