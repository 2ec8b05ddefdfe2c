"""Speed and memory beside the peers: distilgpt2, fp32, tinyshakespeare.txt."""

import shutil

from benchmarks.harness import compare, in_turn, median, run, table

CONTENDERS = ("fastlm", "trainer", "trl", "fastai", "compiled_loop")


def _train(data: str, who: str, **settings: object) -> dict[str, object]:
    return {"job": "contenders.train", "data": data, "who": who, **settings}


def training(data: str, repeats: int) -> None:
    "tokens a second at 4 × 256, dropout 0.1"
    compare(in_turn(repeats, {who: _train(data, who) for who in CONTENDERS}), "tokens/s", "trainer")


def large_batches(data: str, repeats: int) -> None:
    "on a GPU only: tokens a second and peak memory in bf16 at 16 × 1024, dropout 0.1"
    import torch

    if not torch.cuda.is_available():
        print("Skipped: there is no GPU.")
        return
    shape = {"precision": "bf16", "bs": 16, "seq_len": 1024, "steps": 16}
    jobs = {who: _train(data, who, **shape) for who in CONTENDERS}
    jobs["fastlm, compiled"] = _train(data, "fastlm", options={"compile": True}, **shape)
    results = in_turn(repeats, jobs)
    compare(results, "tokens/s", "trainer")
    compare(results, "peak_mb", "trainer")
    best = run("contenders.limit", precision="bf16", seq_len=1024)
    print(f"limit: {best['tokens/s']:,.0f} tokens/s, from {best['GFLOP/s']:,.0f} GFLOP/s")


def no_dropout(data: str, repeats: int) -> None:
    "tokens a second at 4 × 256 with no dropout, beside the machine's limit"
    jobs = {"limit": {"job": "contenders.limit"}} | {
        who: _train(data, who, dropout=0.0) for who in ("fastlm", "trainer")
    }
    results = in_turn(
        repeats,
        jobs | {"fastlm, sampled": _train(data, "fastlm", dropout=0.0, options={"sampled_softmax": True})},
    )
    compare(results, "tokens/s", "limit")
    best, usual = (median(results["limit"], key) for key in ("GFLOP/s", "usual GFLOP/s"))
    print(f"matrix products: {best:.0f} GFLOP/s at best, which sets the limit, and {usual:.0f} in the median")


def memory(data: str, repeats: int) -> None:
    "peak memory over three steps at 4 × 1024"
    for dropout in (0.1, 0.0):
        print(f"dropout {dropout}\n")
        jobs = {who: _train(data, who, seq_len=1024, steps=3, dropout=dropout) for who in ("fastlm", "trainer")}
        results = in_turn(repeats, jobs)
        compare(results, "peak_mb", "trainer")
        compare(results, "tokens/s", "trainer")


def inference(data: str, repeats: int) -> None:
    "validation beside Trainer"
    jobs = {who: {"job": "contenders.validate", "who": who, "data": data} for who in ("fastlm", "trainer")}
    compare(in_turn(repeats, jobs), "tokens/s", "trainer")


def generating(data: str, repeats: int) -> None:
    "one prompt beside transformers' generate, and beside llama.cpp if llama-bench is on the PATH"
    jobs = {who: {"job": "contenders.generate", "who": who, "data": data} for who in ("fastlm", "transformers")}
    jobs |= {f"{who}, greedy": job | {"greedy": True} for who, job in jobs.items()}
    if shutil.which("llama-bench"):
        jobs |= {f"llama.cpp, {dtype}": {"job": "contenders.llama_cpp", "dtype": dtype} for dtype in ("f32", "q8_0")}
    compare(in_turn(repeats, jobs), "tokens/s", "transformers")


def overhead(data: str, repeats: int) -> None:
    "the share of a step spent in fastai's loop and the loader, on a million parameters"
    results, keys = (
        [run("contenders.loop_share", data=data) for _ in range(repeats)],
        ["parameters", "ms a step", "share"],
    )
    table(keys, [[median(results, key) for key in keys]])
