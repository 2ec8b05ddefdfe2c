"""Time to a loss: the peer runs for a set number of steps, and fastlm for as few as end as low."""

import itertools
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from functools import cache

from benchmarks.harness import Result, run, table

CORPORA = "shakespeare", "portuguese", "instructions"
LENGTHS = 8, 12, 16, 20, 24, 28, 32, 40
FIRST_TRIAL = {"lr": 2e-4, "mom": 0.9, "drop_mult": 0, "warm_up": 0.1}
CHANGES = {"mom": 0.5}, {"lr": 4e-4}, {"drop_mult": 1}, {"warm_up": 0.3}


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
    recipe: dict[str, float] = field(default_factory=dict)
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


def _plot(races: list[tuple[Runner, Runner]], file: str) -> None:
    from matplotlib import pyplot as plt

    figure, panels = plt.subplots(1, len(CORPORA), figsize=(10, 3), layout="constrained")
    for ours, peer in races:
        panel = panels[CORPORA.index(ours.corpus)]
        for runner, colour, label in [(ours, "C0", "fastlm"), (peer, "C1", "Trainer or SFTTrainer")]:
            points = [(result["seconds"], result["loss"]) for _, result in sorted(runner.results.items())]
            panel.plot(*zip(*points), marker="os^"[runner.seed % 3], color=colour, label=f"{label}, seed {runner.seed}")
        panel.set(title=ours.corpus.title(), xlabel="Seconds of a whole run")
    for panel in panels:
        panel.set_xlim(left=0)
    panels[0].set_ylabel("Validation loss at its end")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(file, dpi=110)


def against_defaults(data: str, repeats: int) -> None:
    "defaults against 40 steps of Trainer's defaults, a seed a turn; draws loss_against_time.png"
    races = [
        (Runner("fastlm", data, corpus, seed), Runner("peer", data, corpus, seed))
        for corpus, seed in itertools.product(CORPORA, range(repeats))
    ]
    for ours, peer in races:
        _race(ours, peer, 40)
    _plot(races, "loss_against_time.png")


def other_model(data: str, repeats: int) -> None:
    "the same on SmolLM2-135M, against 24 steps and with one seed"
    for corpus in ("shakespeare", "instructions"):
        ours, peer = (Runner(who, data, corpus, 0, model="HuggingFaceTB/SmolLM2-135M") for who in ("fastlm", "peer"))
        _race(ours, peer, 24)


def _search(who: str, data: str, corpus: str, steps: int) -> Runner:
    "Try each of CHANGES in turn on seed 0, and keep those that lower the loss."
    best = Runner(who, data, corpus, 0, FIRST_TRIAL)
    trials = [best]
    for change in CHANGES:
        trials.append(Runner(who, data, corpus, 0, best.recipe | change))
        best = min(best, trials[-1], key=lambda trial: trial.after(steps)["loss"])
    rows = [[trial.recipe, trial.after(steps)["loss"], "kept" if trial is best else ""] for trial in trials]
    table([f"{corpus}, {who}", "loss", ""], rows)
    return best


def against_tuned(data: str, repeats: int) -> None:
    "both sides in bf16 if the CPU has it and after the same search, against 24 steps of Trainer, a seed a turn"
    for corpus in CORPORA:
        ours, peer = (_search(who, data, corpus, 24) for who in ("fastlm", "peer"))
        _race(ours, peer, 24)
        for seed in range(1, repeats):
            _race(replace(ours, seed=seed), replace(peer, seed=seed), 24)
