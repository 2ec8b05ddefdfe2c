"""`fine_tune()` with no arguments, beside the best of 1, 2 and 4 plain epochs. Test rows choose nothing."""

import time
from functools import partial
from pathlib import Path

import pandas as pd
from fastai.torch_core import set_seed

from benchmarks.chats import MODEL, instructions, only
from benchmarks.harness import Result, run, table
from fastlm import CausalLMDataLoaders, CausalLMLearner, causal_lm_learner


def _train(learn: CausalLMLearner, epochs: int | None, minutes: float | None = None) -> Result:
    "Train by `fine_tune` if `epochs` is None, and not at all if it is 0."
    start = time.perf_counter()
    if epochs is None:
        learn.fine_tune(minutes=minutes)
    elif epochs:
        learn.fit_one_cycle(epochs)
    seconds = time.perf_counter() - start
    cost = {"seconds": seconds, "steps": len(learn.recorder.losses) if epochs != 0 else 0}
    if epochs is not None:
        return cost | {"validating": ""}
    n_validations = len(learn.recorder.rows) + 1  # one is before the first step
    start = time.perf_counter()
    learn.validate()  # on all the rows, so this is an upper bound
    return cost | {"validating": n_validations * (time.perf_counter() - start) / seconds}


def _corpus(data: str, language: str) -> str:
    if language == "English":
        return Path(data, "tinyshakespeare.txt").read_text()
    return "\n".join(file.read_text(encoding="utf-8") for file in sorted(Path(data, "eca-de-queiros/train").iterdir()))


def text_job(data: str, model: str, language: str, kb: int, epochs: int | None, minutes: float | None = None) -> Result:
    "The text after the training text is held out, and WikiText measures forgetting."
    set_seed(0)
    text = _corpus(data, language)
    Path("corpus.txt").write_text(text[: kb * 1000], encoding="utf-8")
    learn = causal_lm_learner(CausalLMDataLoaders.from_file("corpus.txt", model, bs=4, seq_len=128, seed=0))
    result = _train(learn, epochs, minutes)
    outside = Path(data, "wikitext-2-test.txt").read_text(encoding="utf-8")[:12_000]
    losses = [learn.evaluate([each], seq_len=128).loss for each in (text[kb * 1000 :][:10_000], outside)]
    return result | dict(zip(["loss", "outside"], losses))


def _race(name: str, job: partial[Result]) -> None:
    base = job(epochs=0)
    rows = []
    for epochs in (1, 2, 4, None):
        result = job(epochs=epochs)
        figures = [base["loss"] - result["loss"], result["outside"] - base["outside"]]
        rows.append([epochs or "fine_tune", *figures, result["steps"], result["seconds"], result["validating"]])
    table([name, "gain", "forgetting", "steps", "seconds", "share validating"], rows)


def _text(data: str, model: str, language: str, kb: int) -> None:
    job = partial(run, "fine_tuning.text_job", data=data, model=model, language=language, kb=kb)
    _race(f"{model}, {kb} KB of {language}", job)


def small_text(data: str, repeats: int) -> None:
    "fine_tune() on 20 KB of English and of Portuguese, and once on SmolLM2-135M"
    _text(data, "distilgpt2", "English", 20)
    _text(data, "distilgpt2", "Portuguese", 20)
    _text(data, "HuggingFaceTB/SmolLM2-135M", "English", 20)


def large_text(data: str, repeats: int) -> None:
    "fine_tune() on 200 KB of English and of Portuguese"
    for language in ("English", "Portuguese"):
        _text(data, "distilgpt2", language, 200)


def minutes(data: str, repeats: int) -> None:
    "the seconds that fine_tune(minutes=1) takes on 1 MB of English"
    result = run(
        "fine_tuning.text_job", data=data, model="distilgpt2", language="English", kb=1000, epochs=None, minutes=1
    )
    table(["seconds", "loss"], [[result["seconds"], result["loss"]]])


def answers_job(data: str, task: str, epochs: int | None) -> Result:
    set_seed(0)
    if task == "e2e":
        train, test = (pd.read_json(Path(data, "e2e", f"{split}.jsonl"), lines=True) for split in ("train", "test"))
        columns = {"user_col": "text", "assistant_col": "fields"}
    else:
        rows = only(instructions(data), "prompt", "completion")
        train, test, columns = rows[:300], rows[935:1045], {}
    learn = causal_lm_learner(CausalLMDataLoaders.from_chats(train, MODEL, seed=0, **columns))
    return _train(learn, epochs) | {
        "loss": learn.evaluate(test).loss,
        "grade": learn.grade(test, max_new_tokens=64).mean,
    }


def _answers(data: str, task: str) -> None:
    results = {
        epochs: run("fine_tuning.answers_job", data=data, task=task, epochs=epochs) for epochs in (1, 2, 4, None)
    }
    keys = ["grade", "loss", "seconds"]
    table(
        [task, *keys], [[epochs or "fine_tune", *(result[key] for key in keys)] for epochs, result in results.items()]
    )


def json_answers(data: str, repeats: int) -> None:
    "fine_tune() on 300 records of E2E, graded by same_json"
    _answers(data, "e2e")


def open_answers(data: str, repeats: int) -> None:
    "fine_tune() on 300 instructions, graded by token_f1"
    _answers(data, "instructions")
