"""The same training job for fastlm and each peer: the same tokens, precision, AdamW, and clipping at 1."""

import os
import statistics
import time
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, set_seed

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODEL = os.environ.get("BENCHMARK_MODEL", "distilgpt2")
WARM_UP = 2


def now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def mark() -> Any:
    "The moment at which the work so far ends. Unlike `now`, it does not make the host wait for a GPU."
    return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)) if DEVICE == "cuda" else now()


def durations(ticks: list[Any]) -> list[float]:
    "The seconds from each `mark` to the next."
    now()
    return [a.elapsed_time(b) / 1000 if DEVICE == "cuda" else b - a for a, b in pairwise(ticks)]


@dataclass
class Job:
    data: str
    steps: int = 8 if DEVICE == "cpu" else 50
    bs: int = 4
    seq_len: int = 256
    dropout: float = 0.1
    lr: float = 3e-4
    precision: str = "fp32"
    checkpoint: str = MODEL
    options: dict[str, Any] = field(default_factory=dict)
    ticks: list[Any] = field(default_factory=list)

    def __post_init__(self) -> None:
        set_seed(0)
        self.file = Path(self.data, "tinyshakespeare.txt")
        self.tokenizer = AutoTokenizer.from_pretrained(self.checkpoint)
        dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], self.dropout)  # only GPT-2 has them
        config = AutoConfig.from_pretrained(self.checkpoint, **dropouts)
        self.model = AutoModelForCausalLM.from_pretrained(self.checkpoint, config=config, dtype="float32").to(DEVICE)

    def tick(self) -> None:
        self.ticks.append(mark())

    def rows(self) -> torch.Tensor:
        "The first 90% of the tokens, in full rows."
        ids = torch.tensor(self.tokenizer.encode(self.file.read_text(), verbose=False))
        ids = ids[: round(0.9 * len(ids))]
        return ids[: len(ids) // self.seq_len * self.seq_len].view(-1, self.seq_len)

    def hf_options(self) -> dict[str, Any]:
        from transformers import TrainerCallback

        class Ticks(TrainerCallback):
            def on_step_end(*_: Any, **__: Any) -> None:
                self.tick()

        return {"model": self.model, "callbacks": [Ticks()]}

    def hf_arguments(self) -> dict[str, Any]:
        return {
            "output_dir": "out",
            "max_steps": self.steps,
            "per_device_train_batch_size": self.bs,
            "learning_rate": self.lr,
            "save_strategy": "no",
            "report_to": [],
            "use_cpu": DEVICE == "cpu",
            "bf16": self.precision == "bf16",
            "fp16": self.precision == "fp16",
            "gradient_checkpointing": False,
            "disable_tqdm": True,
        }


def fastai_ticks(ticks: list[Any], steps: int | None = None) -> Any:
    "A callback that notes the end of each step. Given `steps`, it stops the fit there, before any validation."
    from fastai.callback.core import Callback, CancelFitException

    def after_batch(cb: Callback) -> None:
        if cb.training:
            ticks.append(mark())
        if len(ticks) == steps:
            raise CancelFitException

    return Callback(after_batch=after_batch)


def fastlm(job: Job) -> None:
    from fastlm import CausalLMDataLoaders, causal_lm_learner

    dls = CausalLMDataLoaders.from_file(job.file, job.tokenizer, bs=job.bs, seq_len=job.seq_len, seed=0)
    learn = causal_lm_learner(dls, job.model, precision=job.precision, **job.options)
    learn.fit_steps(job.steps, job.lr, cbs=fastai_ticks(job.ticks, job.steps))


def trainer(job: Job) -> None:
    from transformers import Trainer, TrainingArguments

    rows = [{"input_ids": row, "labels": row} for row in job.rows()]
    Trainer(args=TrainingArguments(**job.hf_arguments()), train_dataset=rows, **job.hf_options()).train()


def trl(job: Job) -> None:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    rows, arguments = (
        Dataset.from_dict({"input_ids": job.rows().tolist()}),
        SFTConfig(max_length=job.seq_len, **job.hf_arguments()),
    )
    SFTTrainer(args=arguments, train_dataset=rows, processing_class=job.tokenizer, **job.hf_options()).train()


def fastai(job: Job) -> None:
    from fastai.text.all import Callback, CrossEntropyLossFlat, DataLoaders, GradientClip, Learner, LMDataLoader

    loader = LMDataLoader([job.rows().flatten()], bs=job.bs, seq_len=job.seq_len)
    logits = Callback(after_pred=lambda cb: setattr(cb.learn, "pred", cb.pred.logits))
    job.model.config.use_cache = False
    cbs = [logits, GradientClip(1.0), fastai_ticks(job.ticks, job.steps)]
    learn = Learner(DataLoaders(loader, loader, device=DEVICE), job.model, loss_func=CrossEntropyLossFlat(), cbs=cbs)
    (learn.to_bf16() if job.precision == "bf16" else learn).fit(1, job.lr)


def compiled_loop(job: Job) -> None:
    model, rows = torch.compile(job.model.train()), job.rows().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), job.lr, fused=True)
    for x in rows[torch.randperm(len(rows))].split(job.bs)[: job.steps]:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=job.precision == "bf16"):
            loss = model(input_ids=x, labels=x, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        job.tick()


def rate(ticks: list[Any], tokens: int) -> float:
    "Tokens a second in the median step after the warm-up."
    return tokens / statistics.median(durations(ticks[WARM_UP - 1 :]))


def train(who: str, **settings: Any) -> dict[str, float]:
    job = Job(**settings)
    globals()[who](job)
    return {"tokens/s": rate(job.ticks, job.bs * job.seq_len)}


def limit(precision: str = "fp32", seq_len: int = 256) -> dict[str, float]:
    "The best rate of a large matrix product, over the model's operations a token."
    size, dtype = 2048 if DEVICE == "cpu" else 8192, torch.bfloat16 if precision == "bf16" else torch.float32
    a, b, out = (torch.randn(size, size, device=DEVICE, dtype=dtype) for _ in range(3))
    ticks = [mark()]
    for _ in range(20):
        torch.mm(a, b, out=out)
        ticks.append(mark())
    flops, config = 2 * size**3 / min(durations(ticks)), AutoConfig.from_pretrained(MODEL)
    layers, width, vocabulary = config.n_layer, config.n_embd, config.vocab_size
    return {
        "GFLOP/s": flops / 1e9,
        "tokens/s": flops / (6 * (12 * layers * width**2 + vocabulary * width) + 12 * layers * width * seq_len),
    }
