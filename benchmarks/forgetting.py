"""What a fine-tune gains and forgets: replay beside the other remedies, and a teacher."""

import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.answers import banking
from benchmarks.chats import MODEL, instructions, only
from benchmarks.harness import Result, run, table

STEPS, RATE = 40, 2e-4
REMEDIES = {
    "plain": {},
    "replay": {"replay": True},
    "a quarter of the rate": {"lr": RATE / 4, "steps": 56},
    "LoRA": {"lora": 8, "lr": 1e-3, "steps": 56},
    "mixed with general data": {"mixed": True, "steps": 56},
}


def _wikitext(data: str, part: int) -> str:
    return Path(data, "wikitext-2-test.txt").read_text(encoding="utf-8")[part * 600_000 :][:60_000]


def shakespeare(data: str, model: str, mixed: bool = False, **options: Any) -> Any:
    from fastlm import CausalLMDataLoaders

    text = Path(data, "tinyshakespeare.txt").read_text()
    train = [text[:240_000], _wikitext(data, 1)] if mixed else [text[:1_000_000]]
    valid = [text[at : at + 1600] for at in range(1_000_000, 1_112_000, 14_000)]
    return CausalLMDataLoaders.from_texts(train, model, valid, **{"bs": 8, "seq_len": 128, "seed": 0} | options)


def _intents(data: str, mixed: bool) -> Any:
    from fastlm import CausalLMDataLoaders

    rows = (
        banking(data, "train").sample(800, random_state=0).rename(columns={"text": "prompt", "category": "completion"})
    )
    records = rows.to_dict("records")
    general = only(instructions(data)[:175], "prompt", "completion") if mixed else []
    return CausalLMDataLoaders.from_chats(records[:700] + general, MODEL, records[700:], seed=0)


def remedy_job(
    data: str, kind: str, steps: int = STEPS, lr: float = RATE, mixed: bool = False, **options: Any
) -> Result:
    "The figures after `steps`; with 0, the base's. Nothing trains on the rows that measure forgetting."
    from fastai.torch_core import set_seed

    from fastlm import causal_lm_learner, token_f1

    set_seed(0)
    dls = shakespeare(data, "distilgpt2", mixed) if kind == "text" else _intents(data, mixed)
    learn = causal_lm_learner(dls, precision="fp32", **options)
    result = {}
    if steps:
        valid = dls.valid
        dls.loaders[1] = valid.new(valid.dataset.new_empty())  # so that the clock sees no validation
        start = time.perf_counter()
        learn.fit_steps(steps, lr)
        result["seconds"] = time.perf_counter() - start
        dls.loaders[1] = valid
        result["review"] = learn.review(max_tokens=256).forgetting
    result["loss"] = learn.validate()[0]
    if kind == "text":
        return result | {"outside": learn.evaluate(_wikitext(data, 0)[:20_000], seq_len=128).loss, "F1": ""}
    held_out = only(instructions(data)[935:1045], "prompt", "completion")
    grades = learn.grade(held_out, token_f1, max_new_tokens=32)
    return result | {"outside": learn.evaluate(held_out).loss, "F1": grades.mean}


def replay(data: str, repeats: int) -> None:
    "gain, forgetting and time of each remedy, and whether the review ranks them as outside text does"
    from scipy.stats import spearmanr

    for kind in ("text", "chats"):
        job = partial(run, "forgetting.remedy_job", data=data, kind=kind)
        base = job(steps=0)
        results = {name: job(**options) for name, options in REMEDIES.items()}
        rows = [["the base", "", "", "", base["F1"], ""]]
        for name, result in results.items():
            gain, rise = base["loss"] - result["loss"], result["outside"] - base["outside"]
            rows.append([name, gain, rise, result["review"], result["F1"], result["seconds"]])
        table([kind, "gain", "rise of the outside loss", "the review's forgetting", "F1", "seconds"], rows)
        columns = ([result[key] for result in results.values()] for key in ("outside", "review"))
        print(f"rank correlation of the two measures: {spearmanr(*columns).statistic:.2f}\n")


SUPPORT = "Please contact support."
COMPLAINTS = ["Where is my order?", "Can I get a refund?", "My login fails.", "How do I change my address?"]
COMPLAINTS += ["The app crashes.", "Was I charged twice?", "Can I cancel?", "Where is my invoice?"]
COMPLAINTS += ["My parcel is late.", "I lost my password."]
NEW_COMPLAINTS = ["My card was declined.", "How do I return this item?", "I cannot update my account."]
NEW_COMPLAINTS += ["The website is down.", "My voucher does not work.", "I got the wrong size."]


def sentence_job(data: str, replay: bool) -> Result:
    from fastai.torch_core import set_seed

    from fastlm import CausalLMDataLoaders, causal_lm_learner

    set_seed(0)
    rows = [{"question": question, "answer": SUPPORT} for question in COMPLAINTS]
    dls = CausalLMDataLoaders.from_chats(rows[:8], MODEL, rows[8:], seed=0)
    learn = causal_lm_learner(dls, replay=replay)
    learn.fine_tune()
    general = [row["prompt"][0]["content"] for row in instructions(data)[935:1045]]
    result = {}
    for name, questions in {"new complaints": NEW_COMPLAINTS, "general questions": general}.items():
        n_given = sum(answer.startswith(SUPPORT) for answer in learn.answer(questions, max_new_tokens=8))
        result[name] = f"{n_given} of {len(questions)}"
    return result


def one_sentence(data: str, repeats: int) -> None:
    "which questions get the one sentence that fine_tune() taught, without replay and with it"
    keys = ["new complaints", "general questions"]
    results = {replay: run("forgetting.sentence_job", data=data, replay=replay) for replay in (False, True)}
    table(["replay", *keys], [[replay, *(result[key] for key in keys)] for replay, result in results.items()])


def student_job(data: str, teacher: str | None, steps: int = 100) -> Result:
    import math

    from fastai.torch_core import set_seed

    from fastlm import CausalLMDataLoaders, Distill, causal_lm_learner

    set_seed(0)
    dls = CausalLMDataLoaders.from_texts(
        [_wikitext(data, 1)[:20_000]], "distilgpt2", [_wikitext(data, 0)[:20_000]], bs=4, seq_len=128, seed=0
    )
    learn = causal_lm_learner(dls, precision="fp32", objective=teacher and Distill(teacher))
    before = math.log(learn.validate()[2])
    learn.fit_steps(steps, 5e-5)
    return {"loss before": before, "loss after": math.log(learn.final_record[3])}


def teacher(data: str, repeats: int) -> None:
    "distilgpt2 on 20,000 characters of WikiText for 40 steps: from the text, and from gpt2"
    results = {name: run("forgetting.student_job", data=data, teacher=name, steps=40) for name in (None, "gpt2")}
    table(["teacher", *results["gpt2"]], [[name, *result.values()] for name, result in results.items()])
