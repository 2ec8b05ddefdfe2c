"""Answering in bulk: SmolLM2-135M-Instruct on the instructions and Banking77."""

import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.chats import MODEL, instructions
from benchmarks.harness import Result, compare, in_turn, run

N_PROMPTS, LIMIT = 192, 64


def banking(data: str, split: str) -> pd.DataFrame:
    return pd.read_csv(Path(data, "banking77", f"{split}.csv"))


def _task(data: str, task: str) -> tuple[list[str], list[str] | None]:
    "The questions, and the choices if the task has any."
    if task == "instructions":
        return [row["prompt"][0]["content"] for row in instructions(data)[-N_PROMPTS:]], None
    test = banking(data, "test")
    return test.text.sample(N_PROMPTS, random_state=0).tolist(), sorted({*test.category})


def _transformers(lm: Any, questions: list[str], choices: list[str] | None, bs: int) -> list[str]:
    tokenizer, answers, following = lm.tokenizer, {}, defaultdict(list)
    for ids in (tokenizer.encode(text) + [tokenizer.eos_token_id] for text in choices or []):
        for i, token in enumerate(ids):
            following[tuple(ids[:i])].append(token)
    turns = [[{"role": "user", "content": text}] for text in questions]
    prompts = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    order = sorted(range(len(prompts)), key=lambda i: len(tokenizer.encode(prompts[i])))
    for rows in (order[at : at + bs] for at in range(0, len(order), bs)):
        batch = tokenizer([prompts[i] for i in rows], padding=True, padding_side="left", return_tensors="pt")
        width = batch.input_ids.shape[1]

        def allowed(_: int, ids: Any, width: int = width) -> list[int]:
            return following.get(tuple(ids[width:].tolist()), [tokenizer.eos_token_id])

        options = {
            "max_new_tokens": LIMIT,
            "do_sample": False,
            "prefix_allowed_tokens_fn": allowed if choices else None,
        }
        out = lm.model.generate(**batch.to(lm.model.device), **options)
        answers.update(zip(rows, tokenizer.batch_decode(out[:, width:], skip_special_tokens=True)))
    return [answers[i] for i in range(len(prompts))]


def labeller_job(data: str, folder: str) -> Result:
    "Tunes the model on Banking77, since the cost of exact choices depends on how sure a model is."
    from fastlm import CausalLMDataLoaders, causal_lm_learner

    dls = CausalLMDataLoaders.from_labels(banking(data, "train_10"), MODEL, valid_pct=0, bs=16, seed=0)
    learn = causal_lm_learner(dls)
    learn.fit_one_cycle(2)
    return {"model": str(learn.save_pretrained(folder))}


def answer_job(who: str, data: str, task: str, model: str = MODEL, bs: int = 32, precision: str = "fp32") -> Result:
    from fastlm import load_lm

    lm, (questions, choices) = load_lm(model, dtype=precision), _task(data, task)
    lm.chat("Hello", max_new_tokens=2)  # which reads the weights from the disk
    start = time.perf_counter()
    if who == "fastlm":
        answers = lm.answer(questions, choices=choices, max_new_tokens=LIMIT)
    else:
        answers = _transformers(lm, questions, choices, bs)
    return {"answers/s": len(answers) / (time.perf_counter() - start), "answers": answers}


def best_batch_size(job: Result) -> int:
    return max((32, 64, N_PROMPTS), key=lambda bs: run(**job, who="transformers", bs=bs)["answers/s"])


def n_same(runs: list[Result], others: list[Result]) -> int:
    return sum(a == b for a, b in zip(runs[0]["answers"], others[0]["answers"]))


def answering(data: str, repeats: int) -> None:
    "answers a second beside transformers' generate at its best batch size, freely and among a tuned model's labels"
    with tempfile.TemporaryDirectory() as folder:
        labeller = run("answers.labeller_job", data=data, folder=folder)["model"]
        for task, model in {"banking77": labeller, "instructions": MODEL}.items():
            job = {"job": "answers.answer_job", "data": data, "task": task, "model": model}
            best = best_batch_size(job)
            results = in_turn(repeats, {who: job | {"who": who, "bs": best} for who in ("fastlm", "transformers")})
            same = n_same(results["fastlm"], results["transformers"])
            print(f"{task}: the peer's batches have {best} rows, and {same} of {N_PROMPTS} answers are the same\n")
            compare(results, "answers/s", "transformers")
