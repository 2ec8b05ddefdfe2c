"""GRPO beside TRL's GRPOTrainer: SmolLM2-135M-Instruct, fp32, 2 prompts by 8 answers, token F1 as the reward."""

import statistics
import time
from itertools import pairwise
from typing import Any

from benchmarks.chats import MODEL, instructions
from benchmarks.harness import Result, compare, in_turn, run, table

RATE = 3e-5


def _records(data: str, long: bool) -> list[dict[str, Any]]:
    ending = " Explain at length, step by step." * long
    return [
        {
            "prompt": [{"role": "user", "content": row["prompt"][0]["content"] + ending}],
            "answer": row["completion"][0]["content"],
        }
        for row in instructions(data)
    ]


def _fastlm(lm: Any, rows: list[dict[str, Any]], steps: int, limit: int, seed: int, tick: Any) -> None:
    from fastai.callback.core import Callback

    from fastlm import GRPO, CausalLMDataLoaders, causal_lm_learner, token_f1

    dls = CausalLMDataLoaders.from_prompts(rows, lm.tokenizer, valid_pct=0, bs=2, seed=seed)
    learn = causal_lm_learner(dls, lm, precision="fp32", objective=GRPO(token_f1, max_new_tokens=limit))
    learn.fit_steps(steps, RATE, cbs=Callback(before_train=lambda _: tick(), after_batch=lambda _: tick()))


def _trl(lm: Any, rows: list[dict[str, Any]], steps: int, limit: int, seed: int, tick: Any) -> None:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from fastlm import token_f1

    class Ticks(TrainerCallback):
        def on_step_end(*_: Any, **__: Any) -> None:
            tick()

        on_train_begin = on_step_end

    def reward(completions: list[list[dict[str, str]]], answer: list[str], **_: Any) -> list[float]:
        return [token_f1(turns[0]["content"], reference) for turns, reference in zip(completions, answer)]

    settings = {"max_steps": steps, "learning_rate": RATE, "max_completion_length": limit, "seed": seed}
    settings |= {"per_device_train_batch_size": 16, "num_generations": 8, "gradient_checkpointing": False}
    on_cpu = lm.model.device.type == "cpu"
    arguments = GRPOConfig("out", use_cpu=on_cpu, bf16=False, save_strategy="no", report_to=[], **settings)
    options = {"train_dataset": Dataset.from_list(rows), "processing_class": lm.tokenizer, "callbacks": [Ticks()]}
    GRPOTrainer(lm.model, reward, arguments, **options).train()


def grpo_job(who: str, data: str, steps: int, limit: int = 32, seed: int = 0, grade_every: int = 0) -> Result:
    "The median step after the first. With `grade_every`, also the held-out F1 against the seconds of training."
    from transformers import set_seed

    from fastlm import load_lm, token_f1

    set_seed(seed)
    lm, records, spans, curve = load_lm(MODEL, dtype="fp32"), _records(data, long=limit > 32), [], []

    def tick() -> None:
        ended = time.perf_counter()
        if grade_every and len(spans) % grade_every == 0:
            seconds = sum(later[0] - earlier[1] for earlier, later in pairwise([*spans, (ended, 0)]))
            curve.append((seconds, lm.grade(records[935:1045], token_f1, max_new_tokens=limit).mean))
        spans.append((ended, time.perf_counter()))

    (_fastlm if who == "fastlm" else _trl)(lm, records[:935], steps, limit, seed, tick)
    durations = [later[0] - earlier[1] for earlier, later in pairwise(spans)]
    return {"steps/min": 60 / statistics.median(durations[1:]), "curve": curve}


def grpo(data: str, repeats: int) -> None:
    "steps a minute with answers of up to 32 tokens, and in one turn of up to 128"
    for limit, steps, turns in [(32, 4, repeats), (128, 2, 1)]:
        job = {"job": "rewards.grpo_job", "data": data, "limit": limit, "steps": steps}
        print(f"up to {limit} tokens\n")
        compare(in_turn(turns, {who: job | {"who": who} for who in ("fastlm", "trl")}), "steps/min", "trl")


def _plot(curves: dict[str, list[tuple[float, float]]], file: str) -> None:
    from matplotlib import pyplot as plt

    figure, panel = plt.subplots(figsize=(6, 3), layout="constrained")
    for label, curve in curves.items():
        panel.plot(*zip(*curve), marker="o", label=label)
    panel.set(xlabel="Seconds of training", ylabel="Held-out greedy F1")
    panel.legend(frameon=False)
    figure.savefig(file, dpi=110)


def grpo_learning(data: str, repeats: int) -> None:
    "held-out greedy F1 over 30 steps, on two seeds and on one for TRL; draws reward_against_time.png"
    job = {"job": "rewards.grpo_job", "data": data, "steps": 30, "grade_every": 10}
    runs = [("fastlm", 0), ("trl", 0), ("fastlm", 1)]
    curves = {f"{who}, seed {seed}": run(**job, who=who, seed=seed)["curve"] for who, seed in runs}
    rows = [[name, *(f"{score:.3f} at {seconds:.0f} s" for seconds, score in curve)] for name, curve in curves.items()]
    table(["", "step 0", "10", "20", "30"], rows)
    _plot({"fastlm": curves["fastlm, seed 0"], "GRPOTrainer": curves["trl, seed 0"]}, "reward_against_time.png")
