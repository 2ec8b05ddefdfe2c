"""What only a GPU can show: races in bf16, and the memory on the card beside the table of docs/models.md."""

import gc
import tempfile
from pathlib import Path

import torch

from benchmarks.chats import MODEL
from benchmarks.harness import Result, compare, in_turn, run, table

WAYS: dict[str, Result] = {"full": {}, "lora": {"lora": 8}, "four bits": {"lora": 8, "quantize": "4bit"}}


def _race(title: str, repeats: int, job: Result, peer: str, key: str) -> None:
    print(f"{title}\n")
    results = in_turn(repeats, {who: job | {"who": who, "precision": "bf16"} for who in ("fastlm", peer)})
    compare(results, key, peer)
    compare(results, "peak_mb", peer)


def gpu_races(data: str, repeats: int) -> None:
    "on a GPU only: steps in bf16 beside Trainer and SFTTrainer with bf16=True"
    text, queries = {"job": "contenders.train", "data": data}, {"job": "chats.chat_job", "data": data}
    _race("distilgpt2, 16 × 1,024", repeats, text | {"bs": 16, "seq_len": 1024, "steps": 16}, "trainer", "tokens/s")
    _race("SmolLM2, 8 × 512", repeats, text | {"checkpoint": MODEL, "bs": 8, "seq_len": 512}, "trainer", "tokens/s")
    _race("SmolLM2, GeoQuery", repeats, queries | {"n_queries": 600}, "trl", "rows/s")
    with tempfile.TemporaryDirectory() as folder:
        run("scaling.random_model", size="1B", folder=folder)
        large = {"checkpoint": str(Path(folder, "base")), "bs": 4, "seq_len": 1024, "steps": 16}
        _race("Llama 3.2 1B, 4 × 1,024", repeats, text | large, "trainer", "tokens/s")


def life_on_a_card(data: str, base: str, way: str, card_gb: float | None = None) -> Result:
    "The gigabytes that are computed for a fit, and the peak of each stage on a card that is held to `card_gb`."
    from transformers import AutoConfig, AutoModelForCausalLM

    from fastlm import CausalLMDataLoaders, causal_lm_learner, load_lm
    from fastlm.models.memory import Sizes

    def peak() -> float:
        n_bytes = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return n_bytes / 1e9

    if card_gb:
        torch.cuda.set_per_process_memory_fraction(card_gb * 1e9 / torch.cuda.mem_get_info()[1])
    with torch.device("meta"):
        sizes = Sizes.of(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base)))
    options, text = WAYS[way], Path(data, "tinyshakespeare.txt").read_text()[:20_000]
    found = {"computed": sizes.to_train(options.get("lora"), "quantize" in options) / 1e9}
    dls = CausalLMDataLoaders.from_texts([text], base, valid_pct=0, bs=1, seq_len=128)
    learn = causal_lm_learner(dls, **options)
    learn.fit_steps(3)
    found["load and fit"] = peak()
    learn.save_pretrained("out")
    found["save"] = peak()
    del learn
    gc.collect()
    peak()
    load_lm("out").generate("It was", max_new_tokens=4)
    return found | {"open and write": peak()}


def card_memory(data: str, repeats: int) -> None:
    "on a GPU only: the gigabytes that 1B and 8B random weights take, the last on a card that is held to 15"
    cases = {"1B": [(way, None) for way in WAYS], "8B": [("lora", None), ("four bits", 15)]}
    keys, rows = ["computed", "load and fit", "save", "open and write"], []
    for size, ways in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            run("scaling.random_model", size=size, folder=folder)
            for way, card_gb in ways:
                found = run("gpu.life_on_a_card", data=data, base=str(Path(folder, "base")), way=way, card_gb=card_gb)
                rows.append([size, way, *(found[key] for key in keys)])
    table(["", "", *keys], rows)
