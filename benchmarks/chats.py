"""Conversations and preferences beside TRL: SmolLM2-135M-Instruct, fp32, instructions.json."""

import csv
import json
import statistics
import time
from pathlib import Path
from typing import Any

from benchmarks.contenders import DEVICE, WARM_UP, durations, fastai_ticks, mark
from benchmarks.harness import compare, in_turn, run, table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def instructions(data: str) -> list[dict[str, Any]]:
    "Each record with its turns as lists of messages, which both sides take."
    rows = []
    for record in json.loads(Path(data, "instructions.json").read_text(encoding="utf-8")):
        question = "\n\n".join(filter(None, [record["instruction"], record["input"]]))
        answers = {"completion": record["output"], "chosen": record["chosen"], "rejected": record["rejected"]}
        turns = {name: [{"role": "assistant", "content": text}] for name, text in answers.items()}
        rows.append({"prompt": [{"role": "user", "content": question}]} | turns)
    return rows


def only(rows: list[dict[str, Any]], *keys: str) -> list[dict[str, Any]]:
    return [{key: row[key] for key in keys} for row in rows]


def _rate(ticks: list[Any], bs: int) -> dict[str, float]:
    return {"rows/s": bs / statistics.fmean(durations(ticks[WARM_UP - 1 :]))}


def _ours(dls: Any, precision: str = "fp32") -> dict[str, float]:
    from fastlm import causal_lm_learner

    learn, ticks = causal_lm_learner(dls, precision=precision), []
    learn.fit(1, 1e-5, cbs=fastai_ticks(ticks, len(dls.train)))
    return _rate(ticks, dls.bs)


def _theirs(trainer: Any, config: Any, rows: list[dict[str, Any]], bs: int = 8, **settings: Any) -> dict[str, float]:
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, TrainerCallback

    class Ticks(TrainerCallback):
        def on_step_end(*_: Any, **__: Any) -> None:
            ticks.append(mark())

    ticks: list[Any] = []
    settings |= {"num_train_epochs": 1, "per_device_train_batch_size": bs, "gradient_checkpointing": False}
    settings.setdefault("bf16", False)
    arguments = config("out", use_cpu=DEVICE == "cpu", save_strategy="no", report_to=[], **settings)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    trainer(model, args=arguments, train_dataset=Dataset.from_list(rows), callbacks=[Ticks()]).train()
    return _rate(ticks, bs)


def _queries(data: str, n_rows: int) -> list[dict[str, Any]]:
    "Return `n_rows` of GeoQuery, evenly spaced."
    with open(Path(data, "geoquery", "train.csv"), encoding="utf-8", newline="") as file:
        rows = [
            {
                "prompt": [{"role": "user", "content": row["question"]}],
                "completion": [{"role": "assistant", "content": row["answer"]}],
            }
            for row in csv.DictReader(file)
        ]
    return rows[:: len(rows) // n_rows][:n_rows]


def products_job(data: str, n_queries: int) -> dict[str, float]:
    "The work of the linear layers on one row of GeoQuery: the body's on distinct tokens, and the head's on targets."
    from fastlm import CausalLMDataLoaders, load_lm
    from fastlm.data.layouts import IGNORE, row_length
    from fastlm.kernels.packing import pack

    dls = CausalLMDataLoaders.from_chats(_queries(data, n_queries), MODEL, valid_pct=0, seed=0, device="cpu")
    model = load_lm(MODEL).model
    body, head = model.num_parameters(exclude_embeddings=True), model.get_output_embeddings().weight.numel()
    n_products = 0
    for x, y in dls.train:
        n_products += body * len(pack(x, row_length(y), x.device).to_flat) + head * int((y != IGNORE).sum())
    return {"GFLOP": 6 * n_products / len(dls.train_ds) / 1e9}


def chat_job(who: str, data: str, precision: str = "fp32", n_queries: int = 0) -> dict[str, float]:
    "The rate of one pass over `n_queries` of GeoQuery, or else over 88 of the instructions."
    rows = _queries(data, n_queries) if n_queries else only(instructions(data)[:935:10][:88], "prompt", "completion")
    if who == "fastlm":
        from fastlm import CausalLMDataLoaders

        return _ours(CausalLMDataLoaders.from_chats(rows, MODEL, valid_pct=0, seed=0), precision)
    from trl import SFTConfig, SFTTrainer

    return _theirs(SFTTrainer, SFTConfig, rows, padding_free=True, max_length=None, bf16=precision == "bf16")


def pair_job(who: str, data: str) -> dict[str, float]:
    rows = [row for row in instructions(data)[:935:10] if row["chosen"] != row["rejected"]][:56]
    rows = only(rows, "prompt", "chosen", "rejected")
    if who == "fastlm":
        from fastlm import CausalLMDataLoaders

        return _ours(CausalLMDataLoaders.from_preferences(rows, MODEL, valid_pct=0, seed=0))
    from trl import DPOConfig, DPOTrainer

    return _theirs(DPOTrainer, DPOConfig, rows, precompute_ref_log_probs=True)


def _both(repeats: int, jobs: dict[str, dict[str, Any]], peer: str) -> None:
    results = in_turn(repeats, jobs)
    compare(results, "rows/s", peer)
    compare(results, "peak_mb", peer)


def conversations(data: str, repeats: int) -> None:
    "conversations a second at bs 8, beside SFTTrainer with padding_free"
    _both(repeats, {who: {"job": "chats.chat_job", "who": who, "data": data} for who in ("fastlm", "trl")}, "trl")


def preferences(data: str, repeats: int) -> None:
    "pairs a second at bs 8, beside DPOTrainer with precomputed reference log-probabilities"
    _both(repeats, {who: {"job": "chats.pair_job", "who": who, "data": data} for who in ("fastlm", "trl")}, "trl")


def store_job(data: str, n: int) -> dict[str, float]:
    from fastlm import CausalLMDataLoaders

    rows = only(instructions(data), "prompt", "completion")
    with open("chats.jsonl", "w") as file:
        file.writelines(json.dumps(rows[i % len(rows)]) + "\n" for i in range(n))
    start = time.perf_counter()
    CausalLMDataLoaders.from_chats("chats.jsonl", MODEL)
    return {"seconds": time.perf_counter() - start}


def many_conversations(data: str, repeats: int) -> None:
    "time and peak memory to store 10,000 and 100,000 conversations"
    table(
        ["", "seconds", "peak_mb"], [[n, *run("chats.store_job", data=data, n=n).values()] for n in (10_000, 100_000)]
    )
