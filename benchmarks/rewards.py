"""GRPO beside TRL's GRPOTrainer: SmolLM2-135M-Instruct, fp32, 2 prompts by 8 answers, token F1 as the reward."""

import statistics
import time
from itertools import pairwise
from typing import Any

from benchmarks.chats import MODEL, instructions
from benchmarks.harness import Result, compare, in_turn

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


def _fastlm(lm: Any, rows: list[dict[str, Any]], steps: int, limit: int, tick: Any) -> None:
    from fastai.callback.core import Callback

    from fastlm import GRPO, CausalLMDataLoaders, causal_lm_learner, token_f1

    dls = CausalLMDataLoaders.from_prompts(rows, lm.tokenizer, valid_pct=0, bs=2, seed=0)
    learn = causal_lm_learner(dls, lm, precision="fp32", objective=GRPO(token_f1, max_new_tokens=limit))
    learn.fit_steps(steps, RATE, cbs=Callback(before_train=lambda _: tick(), after_batch=lambda _: tick()))


def _trl(lm: Any, rows: list[dict[str, Any]], steps: int, limit: int, tick: Any) -> None:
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

    settings = {"max_steps": steps, "learning_rate": RATE, "max_completion_length": limit, "seed": 0}
    settings |= {"per_device_train_batch_size": 16, "num_generations": 8, "gradient_checkpointing": False}
    on_cpu = lm.model.device.type == "cpu"
    arguments = GRPOConfig("out", use_cpu=on_cpu, bf16=False, save_strategy="no", report_to=[], **settings)
    options = {"train_dataset": Dataset.from_list(rows), "processing_class": lm.tokenizer, "callbacks": [Ticks()]}
    GRPOTrainer(lm.model, reward, arguments, **options).train()


def grpo_job(who: str, data: str, steps: int, limit: int) -> Result:
    "The median step after the first."
    from transformers import set_seed

    from fastlm import load_lm

    set_seed(0)
    lm, records, ticks = load_lm(MODEL, dtype="fp32"), _records(data, long=limit > 32), []
    train = _fastlm if who == "fastlm" else _trl
    train(lm, records[:935], steps, limit, lambda: ticks.append(time.perf_counter()))
    return {"steps/min": 60 / statistics.median(later - earlier for earlier, later in pairwise(ticks[1:]))}


def grpo(data: str, repeats: int) -> None:
    "steps a minute with answers of up to 32 tokens, and in one turn of up to 128"
    for limit, steps, turns in [(32, 4, repeats), (128, 2, 1)]:
        job = {"job": "rewards.grpo_job", "data": data, "limit": limit, "steps": steps}
        print(f"up to {limit} tokens\n")
        compare(in_turn(turns, {who: job | {"who": who} for who in ("fastlm", "trl")}), "steps/min", "trl")
