"""Whether `fine_tune` keeps to the time that it is given. `suite` judges what it learns."""

import time
from pathlib import Path

from fastai.torch_core import set_seed

from benchmarks.harness import Result, run, table
from fastlm import CausalLMDataLoaders, causal_lm_learner


def minute_job(data: str) -> Result:
    set_seed(0)
    text = Path(data, "tinyshakespeare.txt").read_text()
    Path("corpus.txt").write_text(text[:1_000_000], encoding="utf-8")
    learn = causal_lm_learner(CausalLMDataLoaders.from_file("corpus.txt", "distilgpt2", bs=4, seq_len=128, seed=0))
    start = time.perf_counter()
    learn.fine_tune(minutes=1)
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "loss": learn.evaluate([text[1_000_000:1_010_000]], seq_len=128).loss}


def minutes(data: str, repeats: int) -> None:
    "the seconds that fine_tune(minutes=1) takes on 1 MB of English"
    result = run("fine_tuning.minute_job", data=data)
    table(["seconds", "loss"], [[result["seconds"], result["loss"]]])
