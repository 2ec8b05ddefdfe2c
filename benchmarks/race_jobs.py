"""One whole run in a race to a loss, by fastlm or by the peer."""

import time
from pathlib import Path

from torch import nn
from transformers import set_seed

from benchmarks.chats import instructions, only
from fastlm import CausalLMDataLoaders, CausalLMLearner, causal_lm_learner, load_lm
from fastlm.lm.self_generated import self_generated_texts


def loaders(data: str, corpus: str, model: str, seed: int) -> CausalLMDataLoaders:
    "Batches of 4 × 128 tokens or 8 conversations, and about 2,000 tokens that validate."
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


def base_words(model: str) -> dict[str, list[str] | float]:
    "What forgetting is measured on, as in a review: the base's own samples, and its loss on them."
    lm = load_lm(model)
    words = [
        lm.tokenizer.decode(own.row.targets, skip_special_tokens=True)
        for own in self_generated_texts(lm, 8, 64, seed=0)
    ]
    return {"words": words, "loss": lm.evaluate(words).loss}


def _trainer(learn: CausalLMLearner, data: str, corpus: str, steps: int, seed: int) -> None:
    "Trainer, or SFTTrainer, on the learner's model and rows. Gradient checkpointing would only slow it."
    from datasets import Dataset
    from transformers import Trainer, TrainingArguments
    from trl import SFTConfig, SFTTrainer

    settings = {
        "max_steps": steps,
        "per_device_train_batch_size": learn.dls.bs,
        "seed": seed,
        "use_cpu": learn.dls.device.type == "cpu",
        "bf16": False,
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": [],
    }
    if corpus == "instructions":
        rows = Dataset.from_list(only(instructions(data)[:935], "prompt", "completion"))
        arguments = SFTConfig("out", **settings)
        SFTTrainer(learn.lm.model, arguments, train_dataset=rows, processing_class=learn.tokenizer).train()
    else:
        rows = [{"input_ids": x, "labels": x} for x, _ in learn.dls.train.dataset if len(x) == learn.dls.seq_len]
        Trainer(learn.lm.model, TrainingArguments("out", **settings), train_dataset=rows).train()


def fit(who: str, data: str, corpus: str, model: str, steps: int, seed: int, words: list[str]) -> dict[str, float]:
    "The seconds that the steps take, the exact validation loss, and the loss on `words`."
    set_seed(seed)
    learn = causal_lm_learner(loaders(data, corpus, model, seed), precision="fp32")
    starts = []

    def note_start(module: nn.Module, _: object) -> None:
        if module.training:
            starts.append(time.perf_counter())

    learn.lm.model.get_input_embeddings().register_forward_pre_hook(note_start)
    if who == "fastlm":
        learn.fit_steps(steps)
    else:
        _trainer(learn, data, corpus, steps, seed)
    assert len(starts) == steps, f"{len(starts)} forward passes in {steps} steps"
    return {
        "seconds": (starts[-1] - starts[0]) * steps / (steps - 1),
        "loss": learn.final_record[1] if who == "fastlm" else learn.validate()[0],
        "words_loss": learn.evaluate(words).loss,
    }
