"""Time to a loss, defaults against defaults."""

import itertools
import time
from pathlib import Path
from typing import Any

from benchmarks.chats import instructions, only
from benchmarks.harness import run, table

CORPORA = "shakespeare", "portuguese", "instructions"
PEER_STEPS, LENGTHS = 40, (12, 16, 20, 24, 32, 40)


def loaders(data: str, corpus: str, model: str, seed: int) -> Any:
    "Batches of 4 × 128 tokens or 8 conversations, and about 2,000 tokens that validate."
    from fastlm import CausalLMDataLoaders

    if corpus == "instructions":
        rows = only(instructions(data), "prompt", "completion")
        return CausalLMDataLoaders.from_chats(rows[:935], model, rows[1045:], seed=seed)
    if corpus == "shakespeare":
        text = Path(data, "tinyshakespeare.txt").read_text()
        train, valid = [text[:1_000_000]], [text[at : at + 800] for at in range(1_000_000, 1_112_000, 14_000)]
    else:
        train = sorted(Path(data, "eca-de-queiros/train").iterdir())
        valid = [
            file.read_text(encoding="utf-8")[5000:6300] for file in sorted(Path(data, "eca-de-queiros/valid").iterdir())
        ]
    return CausalLMDataLoaders.from_texts(train, model, valid, bs=4, seq_len=128, seed=seed)


def _trainer(learn: Any, data: str, corpus: str, steps: int, seed: int) -> None:
    "Trainer, or SFTTrainer, with its own defaults; gradient checkpointing would only slow it."
    from datasets import Dataset
    from transformers import Trainer, TrainingArguments
    from trl import SFTConfig, SFTTrainer

    settings = {"max_steps": steps, "per_device_train_batch_size": learn.dls.bs, "seed": seed, "report_to": []}
    settings |= {
        "use_cpu": learn.dls.device.type == "cpu",
        "bf16": False,
        "gradient_checkpointing": False,
        "save_strategy": "no",
    }
    if corpus == "instructions":
        rows = Dataset.from_list(only(instructions(data)[:935], "prompt", "completion"))
        SFTTrainer(
            learn.lm.model, SFTConfig("out", **settings), train_dataset=rows, processing_class=learn.tokenizer
        ).train()
    else:
        rows = [{"input_ids": x, "labels": x} for x, _ in learn.dls.train.dataset if len(x) == learn.dls.seq_len]
        Trainer(learn.lm.model, TrainingArguments("out", **settings), train_dataset=rows).train()


def job(who: str, data: str, corpus: str, steps: int, seed: int, model: str = "distilgpt2") -> dict[str, float]:
    "The seconds from the first forward pass to the last, the validation loss, and the forgetting."
    from transformers import set_seed

    from fastlm import causal_lm_learner, load_lm
    from fastlm.lm.judging import own_words

    set_seed(seed)
    learn = causal_lm_learner(loaders(data, corpus, model, seed), precision="fp32")
    words, ticks = [text for _, text in own_words(load_lm(model))], []
    before = learn.evaluate(words).loss

    def tick(module: Any, *_: Any) -> None:
        if module.training:
            ticks.append(time.perf_counter())

    learn.lm.model.get_input_embeddings().register_forward_pre_hook(tick)
    if who == "fastlm":
        learn.fit_steps(steps)
    else:
        _trainer(learn, data, corpus, steps, seed)
    seconds = (ticks[-1] - ticks[0]) * steps / (steps - 1)
    return {"seconds": seconds, "loss": learn.validate()[0], "forgetting": learn.evaluate(words).loss - before}


def _race(data: str, corpus: str, seed: int) -> None:
    "The peer's run, and fastlm's shortest that ends as low."
    shared = {"data": data, "corpus": corpus, "seed": seed}
    peer = run("defaults.job", who="peer", steps=PEER_STEPS, **shared)
    rows = [[f"{corpus}, seed {seed}: the peer", PEER_STEPS, peer["seconds"], peer["loss"], peer["forgetting"], ""]]
    for steps in LENGTHS:
        result = run("defaults.job", who="fastlm", steps=steps, **shared)
        sooner = f"{peer['seconds'] / result['seconds']:.1f}" if result["loss"] <= peer["loss"] else ""
        rows.append(["fastlm", steps, result["seconds"], result["loss"], result["forgetting"], sooner])
        if sooner:
            break
    table(["", "steps", "seconds", "loss", "forgetting", "times sooner"], rows)


def against_defaults(data: str, repeats: int) -> None:
    "the time that fit_steps needs to reach the loss at which 40 steps of Trainer's defaults end; a seed a turn"
    for corpus, seed in itertools.product(CORPORA, range(repeats)):
        _race(data, corpus, seed)
