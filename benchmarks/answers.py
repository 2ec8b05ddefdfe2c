"""Answering in bulk: SmolLM2-135M-Instruct on the instructions and Banking77."""

import json
import shutil
import socket
import subprocess
import time
import urllib.request
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.chats import MODEL, instructions
from benchmarks.harness import Result, compare, in_turn, run, table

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


def answer_job(who: str, data: str, task: str, bs: int = 32, precision: str = "fp32") -> Result:
    from fastlm import load_lm

    lm, (questions, choices) = load_lm(MODEL, dtype=precision), _task(data, task)
    lm.chat("Hello", max_new_tokens=2)  # which reads the weights from the disk
    start = time.perf_counter()
    if who == "fastlm":
        answers = lm.answer(questions, choices=choices, max_new_tokens=LIMIT)
    else:
        answers = _transformers(lm, questions, choices, bs)
    return {"answers/s": len(answers) / (time.perf_counter() - start), "answers": answers}


def server_job(data: str, task: str, dtype: str, slots: int = 16) -> Result:
    "llama.cpp's server on this machine, with its slots kept busy."
    import torch

    from fastlm import load_lm

    file, (questions, choices) = load_lm(MODEL).save_gguf("model.gguf", dtype), _task(data, task)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    grammar = {"grammar": "root ::= " + " | ".join(map(json.dumps, choices))} if choices else {}

    def ask(question: str) -> str:
        body = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": LIMIT} | grammar
        request = urllib.request.Request(f"http://127.0.0.1:{port}/v1/chat/completions", json.dumps(body).encode())
        reply = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300))
        return reply["choices"][0]["message"]["content"]

    flags = f"--host 127.0.0.1 --port {port} -t {torch.get_num_threads()} -np {slots} -c {256 * slots} --jinja"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["llama-server", "-m", file, *flags.split()], **quiet) as server:
        try:
            for _ in range(300):
                time.sleep(0.1)
                with suppress(OSError):
                    ask("Hello")
                    break
            start = time.perf_counter()
            answers = list(ThreadPoolExecutor(slots).map(ask, questions))
            return {"answers/s": len(answers) / (time.perf_counter() - start), "answers": answers}
        finally:
            server.kill()


def best_batch_size(job: Result) -> int:
    return max((32, 64, N_PROMPTS), key=lambda bs: run(**job, who="transformers", bs=bs)["answers/s"])


def n_same(runs: list[Result], others: list[Result]) -> int:
    return sum(a == b for a, b in zip(runs[0]["answers"], others[0]["answers"]))


def answering(data: str, repeats: int) -> None:
    "answers a second beside transformers' generate at its best batch size, and llama.cpp's server if it is there"
    for task in ("instructions", "banking77"):
        job = {"job": "answers.answer_job", "data": data, "task": task}
        best = best_batch_size(job)
        results = in_turn(repeats, {who: job | {"who": who, "bs": best} for who in ("fastlm", "transformers")})
        same = n_same(results["fastlm"], results["transformers"])
        print(f"{task}: the peer's batches have {best} rows, and {same} of {N_PROMPTS} answers are the same\n")
        if shutil.which("llama-server"):
            results["llama.cpp, f32"] = [run("answers.server_job", data=data, task=task, dtype="f32")]
        compare(results, "answers/s", "transformers")


def many_job(n: int) -> Result:
    from fastlm import CausalLM, gpt2_config, train_tokenizer

    lm = CausalLM(gpt2_config(n_layer=1, n_embd=32), train_tokenizer(["User: Is it even? Assistant: yes no"], 300))
    return {"answers": len(lm.answer((f"Is {i} even?" for i in range(n)), choices=["yes", "no"]))}


def many_answers(data: str, repeats: int) -> None:
    "peak memory for 10,000 and 100,000 prompts, on a tiny model"
    table(["answers", "peak_mb"], [[*run("answers.many_job", n=n).values()] for n in (10_000, 100_000)])
