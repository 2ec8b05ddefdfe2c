"""Speed and memory beside the peers: distilgpt2, fp32, tinyshakespeare.txt."""

from benchmarks.harness import compare, in_turn, run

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


def memory(data: str, repeats: int) -> None:
    "peak memory over three steps at 4 × 1024"
    for dropout in (0.1, 0.0):
        print(f"dropout {dropout}\n")
        jobs = {who: _train(data, who, seq_len=1024, steps=3, dropout=dropout) for who in ("fastlm", "trainer")}
        results = in_turn(repeats, jobs)
        compare(results, "peak_mb", "trainer")
        compare(results, "tokens/s", "trainer")
