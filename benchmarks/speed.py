"""Speed and memory beside the peers: distilgpt2, fp32, tinyshakespeare.txt."""

import statistics
import time

from benchmarks.harness import Result, compare, in_turn, run

CONTENDERS = ("fastlm", "trainer", "trl", "fastai", "compiled_loop")


def _train(data: str, who: str, **settings: object) -> dict[str, object]:
    return {"job": "contenders.train", "data": data, "who": who, **settings}


def training(data: str, repeats: int) -> None:
    "tokens a second at 4 × 256, dropout 0.1"
    compare(in_turn(repeats, {who: _train(data, who) for who in CONTENDERS}), "tokens/s", "trainer")


def large_batches(data: str, repeats: int) -> None:
    "on a GPU only: tokens a second and peak memory in bf16 at 16 × 1024, dropout 0.1"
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


def loss_job(who: str, precision: str) -> Result:
    import torch
    from torch.nn.functional import linear_cross_entropy

    from fastlm.kernels.loss import head_loss

    torch.manual_seed(0)
    hidden, weight = torch.randn(1024, 768), 0.02 * torch.randn(50_257, 768)
    targets, seconds = torch.randint(50_257, (1024,)), []
    options = torch.nn.LinearCrossEntropyOptions() if who == "torch, in chunks" else None
    for _ in range(4):
        inputs = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
        start = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            if who == "fastlm":
                loss = head_loss(*inputs, None, targets)
            else:
                loss = linear_cross_entropy(*inputs, targets, options=options)
        loss.backward()
        seconds.append(time.perf_counter() - start)
    return {"tokens/s": len(targets) / statistics.median(seconds[1:])}


def fused_loss(data: str, repeats: int) -> None:
    "GPT-2's head and loss on 1,024 tokens, forward and backward on the CPU, beside F.linear_cross_entropy"
    for precision in ("fp32", "bf16"):
        print(f"{precision}\n")
        job = {"job": "speed.loss_job", "precision": precision}
        results = in_turn(repeats, {who: job | {"who": who} for who in ("fastlm", "torch", "torch, in chunks")})
        compare(results, "tokens/s", "torch")
        compare(results, "peak_mb", "torch")
