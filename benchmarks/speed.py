"""Speed and memory beside the peers: distilgpt2, fp32, tinyshakespeare.txt."""

from benchmarks.harness import compare, in_turn, median, run, table


def _train(data: str, who: str, **settings: object) -> dict[str, object]:
    return {"job": "contenders.train", "data": data, "who": who, **settings}


def training(data: str, repeats: int) -> None:
    "tokens a second at 4 × 256, dropout 0.1"
    compare(
        in_turn(
            repeats,
            {who: _train(data, who, steps=5) for who in ("fastlm", "trainer", "trl", "fastai", "compiled_loop")},
        ),
        "tokens/s",
        "trainer",
    )


def no_dropout(data: str, repeats: int) -> None:
    "tokens a second at 4 × 256 with no dropout, beside the machine's limit"
    jobs = {"limit": {"job": "contenders.limit"}} | {
        who: _train(data, who, dropout=0.0, steps=5) for who in ("fastlm", "trainer")
    }
    results = in_turn(
        repeats,
        jobs | {"fastlm, sampled": _train(data, "fastlm", dropout=0.0, steps=5, options={"sampled_softmax": True})},
    )
    compare(results, "tokens/s", "limit")
    print(f"matrix products: {median(results['limit'], 'GFLOP/s'):.0f} GFLOP/s")


def memory(data: str, repeats: int) -> None:
    "peak memory over three steps at 4 × 1024"
    for dropout in (0.1, 0.0):
        print(f"dropout {dropout}\n")
        compare(
            in_turn(
                repeats,
                {who: _train(data, who, seq_len=1024, steps=3, dropout=dropout) for who in ("fastlm", "trainer")},
            ),
            "peak_mb",
            "trainer",
        )


def time_to_loss(data: str, repeats: int) -> None:
    "training time of the shortest schedule, in tens of steps, that ends at validation loss 3.82"
    fast = {"dropout": 0.0, "lr": 5e-4, "options": {"sampled_softmax": True}}
    rows = []
    for who, steps, settings in [("fastlm", 30, fast), ("trainer", 40, {})]:
        reached: dict[int, bool] = {}
        while steps > 0 and steps not in reached:
            result = run(**_train(data, who, steps=steps, validate=True, **settings))
            reached[steps] = result["loss"] <= 3.82
            rows.append([who, steps, result["loss"], result["seconds"], "reached" * reached[steps]])
            steps += -10 if reached[steps] else 10
    table(["", "steps", "validation loss", "seconds", ""], rows)


def inference(data: str, repeats: int) -> None:
    "validation beside Trainer, and sampling beside transformers' generate"
    for job, peer in [("validate", "trainer"), ("generate", "transformers")]:
        print(f"{job}\n")
        compare(
            in_turn(repeats, {who: {"job": f"contenders.{job}", "who": who, "data": data} for who in ("fastlm", peer)}),
            "tokens/s",
            peer,
        )


def overhead(data: str, repeats: int) -> None:
    "the share of a step spent in fastai's loop and the loader, on a million parameters"
    results, keys = (
        [run("contenders.loop_share", data=data) for _ in range(repeats)],
        ["parameters", "ms a step", "share"],
    )
    table(keys, [[median(results, key) for key in keys]])
