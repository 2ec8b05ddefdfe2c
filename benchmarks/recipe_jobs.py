"""What each recipe runs."""

import time
from pathlib import Path
from typing import Any

import torch
from fastai.torch_core import set_seed
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from fastlm import CausalLMDataLoaders, GRUConfig, causal_lm_learner, gpt2_config, load_lm, train_tokenizer


def timed_fit(learn: Any, *args: Any, **options: Any) -> dict[str, float]:
    start = time.perf_counter()
    learn.fit_steps(*args, **options)
    return {"seconds": time.perf_counter() - start, "loss": learn.final_record[1], "accuracy": learn.final_record[2]}


def wikitext(data: str) -> dict[str, Any]:
    lm, start = load_lm("gpt2"), time.perf_counter()
    return lm.evaluate(Path(data, "wikitext-2-test.txt"), seq_len=1024).to_dict() | {
        "seconds": time.perf_counter() - start
    }


def from_scratch(data: str, kind: str, steps: int) -> dict[str, Any]:
    set_seed(0)
    file = Path(data, "tinyshakespeare.txt")
    text = file.read_text()
    train, valid = text[: len(text) * 9 // 10], text[len(text) * 9 // 10 :]
    tokenizer = train_tokenizer([train], 1024 if kind == "bpe" else None, kind)
    learn = causal_lm_learner(
        CausalLMDataLoaders.from_texts([train], tokenizer, [valid], bs=12, seq_len=64, seed=0),
        gpt2_config("tiny", n_positions=64),
    )
    return timed_fit(learn, steps) | {
        "bits_per_byte": learn.lm.evaluate(valid).bits_per_byte,
        "sample": repr(learn.generate("ROMEO:", 50, seed=0)),
    }


def _lines(data: str) -> tuple[list[str], list[str], Any]:
    set_seed(0)
    lines = [line for line in Path(data, "tinyshakespeare.txt").read_text().lower().split("\n") if 0 < len(line) < 64]
    return lines[:-1250], lines[-1250:], train_tokenizer(lines, kind="char")


def gru_fastlm(data: str) -> dict[str, float]:
    train, valid, tokenizer = _lines(data)
    dls = CausalLMDataLoaders.from_texts(train, tokenizer, valid, bs=32, by_line=True, max_len=63, seed=0)
    return timed_fit(causal_lm_learner(dls, GRUConfig(d_model=512, n_layers=2)), 900)


def gru_loop(data: str) -> dict[str, float]:
    "Random batches padded to their longest line, under a one-cycle schedule."
    train, valid, tokenizer = _lines(data)
    layers = nn.ModuleList(
        [nn.Embedding(len(tokenizer), 512), nn.GRU(512, 512, 2, batch_first=True), nn.Linear(512, len(tokenizer))]
    )

    def forward(lines: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
        rows = nn.utils.rnn.pad_sequence(
            [torch.tensor([0, *ids, 0]) for ids in tokenizer(lines)["input_ids"]], True, -100
        )
        return layers[2](layers[1](layers[0](rows[:, :-1].clamp(min=0)))[0]).flatten(0, 1), rows[:, 1:].flatten()

    optimizer, start = torch.optim.AdamW(layers.parameters(), fused=True), time.perf_counter()
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=900, pct_start=0.1)
    for batch in torch.randperm(len(train)).repeat(2).split(32)[:900]:
        nn.functional.cross_entropy(*forward([train[i] for i in batch])).backward()
        nn.utils.clip_grad_norm_(layers.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    with torch.no_grad():
        logits, y = forward(valid)
    return {
        "seconds": time.perf_counter() - start,
        "loss": nn.functional.cross_entropy(logits, y).item(),
        "accuracy": (logits.argmax(1) == y)[y >= 0].float().mean().item(),
    }


def openings(folder: str) -> list[str]:
    return [file.read_text(encoding="utf-8")[:8000] for file in sorted(Path(folder, "valid").iterdir())]


def new_language(folder: str, start: str) -> dict[str, float]:
    set_seed(0)
    valid, steps = openings(folder), 40 if start == "english" else 70
    tokenizer = "distilgpt2" if start == "english" else train_tokenizer(Path(folder, "train"), 4096)
    dls = CausalLMDataLoaders.from_texts(
        sorted(Path(folder, "train").iterdir()), tokenizer, valid, bs=4, seq_len=256, seed=0
    )
    learn = causal_lm_learner(dls, "distilgpt2", drop_mult=0)
    if start == "mean row":
        known = AutoTokenizer.from_pretrained("distilgpt2").get_vocab()
        mean = AutoModelForCausalLM.from_pretrained("distilgpt2").get_input_embeddings().weight.data.mean(0)
        learn.lm.model.get_input_embeddings().weight.data[
            [i for token, i in tokenizer.get_vocab().items() if token not in known]
        ] = mean.to(dls.device)
    before = learn.lm.evaluate(valid, 256).bits_per_byte
    result = timed_fit(learn, steps, 5e-4 if start == "english" else None)
    return result | {"steps": steps, "before": before, "after": learn.lm.evaluate(valid, 256).bits_per_byte}
