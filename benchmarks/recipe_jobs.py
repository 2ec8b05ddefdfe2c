"""What each recipe runs."""

import time
from pathlib import Path
from typing import Any

from fastai.torch_core import set_seed

from fastlm import CausalLMDataLoaders, causal_lm_learner, gpt2_config, load_lm, train_tokenizer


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


def openings(folder: str) -> list[str]:
    return [file.read_text(encoding="utf-8")[:8000] for file in sorted(Path(folder, "valid").iterdir())]
