"""What the options for larger jobs gain and cost: the sampled softmax, four bits and sharding."""

import gc
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from benchmarks.harness import run, table

LLAMAS = {
    "1B": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8B": {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32},
}


def sampled(data: str, sampled_softmax: bool, n_steps: int) -> dict[str, float]:
    from fastai.torch_core import set_seed

    from benchmarks.contenders import fastai_ticks, rate
    from fastlm import CausalLMDataLoaders, causal_lm_learner

    set_seed(0)
    plays = Path(data, "tinyshakespeare.txt").read_text()
    train, valid = [plays[:1_000_000]], [plays[-16_000:]]
    dls, ticks = CausalLMDataLoaders.from_texts(train, "distilgpt2", valid, bs=4, seq_len=128, seed=0), []
    learn = causal_lm_learner(dls, sampled_softmax=sampled_softmax)
    learn.fit_steps(n_steps, cbs=fastai_ticks(ticks))
    outside = Path(data, "wikitext-2-test.txt").read_text(encoding="utf-8")[:16_000]
    return {
        "tokens/s": rate(ticks, 512),
        "loss inside": learn.final_record[1],
        "loss on WikiText": learn.lm.evaluate(outside, 256).loss,
    }


def sampled_softmax(data: str, repeats: int) -> None:
    "the sampled loss beside 300 steps of the exact one, in the same time"
    job = partial(run, "scaling.sampled", data=data)
    exact, quick = (job(sampled_softmax=flag, n_steps=14)["tokens/s"] for flag in (False, True))
    lengths = {False: 300, True: round(300 * quick / exact)}
    results = {flag: job(sampled_softmax=flag, n_steps=n_steps) for flag, n_steps in lengths.items()}
    keys = ["tokens/s", "loss inside", "loss on WikiText"]
    rows = [[flag, lengths[flag], *(result[key] for key in keys)] for flag, result in results.items()]
    table(["sampled", "steps", *keys], rows)


def four_bits(data: str, repeats: int) -> None:
    "memory of LoRA on gpt2-medium with the base in fp32 and in four bits"
    for quantize in (None, "4bit"):
        print(
            quantize or "fp32",
            run("scaling.memory_of_a_fit", data=data, model="openai-community/gpt2-medium", lora=8, quantize=quantize),
        )


def host_memory(data: str, repeats: int) -> None:
    "the host's peak memory while a model of 8B random weights is loaded in four bits, tuned, saved and opened again"
    with tempfile.TemporaryDirectory() as folder:
        run("scaling.random_model", size="8B", folder=folder)
        stages = run("scaling.life_of_a_model", data=data, folder=folder)["stages"]
    table(["", "peak private MB", "seconds"], [[name, *figures] for name, figures in stages.items()])


def random_model(size: str, folder: str) -> dict[str, float]:
    "Save random weights in the shape of the Llama 3 of this `size`, in bf16. Its layers are all the same, for speed."
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        config = LlamaConfig(vocab_size=128_256, num_key_value_heads=8, max_position_embeddings=8192, **LLAMAS[size])
        model = LlamaForCausalLM(config).bfloat16()
    values = cache(lambda shape: (0.02 * torch.randn(shape)).bfloat16())
    weights = {name: values(p.shape).clone() for name, p in model.named_parameters()}
    model.save_pretrained(Path(folder, "base"), state_dict=weights, max_shard_size="5GB")
    AutoTokenizer.from_pretrained("distilgpt2").save_pretrained(Path(folder, "base"))
    return {}


def life_of_a_model(data: str, folder: str) -> dict[str, object]:
    "The peak of each stage. Private memory leaves out the pages of mapped files, which the system can drop."
    import psutil

    from fastlm import CausalLMDataLoaders, causal_lm_learner, load_lm

    @contextmanager
    def stage(name: str) -> Iterator[None]:
        def watch() -> None:
            while not done.wait(0.02):
                memory = psutil.Process().memory_info()
                sizes.append((memory.rss - memory.shared) / 1e6)

        sizes, done, start = [0.0], threading.Event(), time.perf_counter()
        threading.Thread(target=watch, daemon=True).start()
        yield
        done.set()
        stages[name] = max(sizes), time.perf_counter() - start

    stages: dict[str, tuple[float, float]] = {}
    base, text = Path(folder, "base"), Path(data, "tinyshakespeare.txt").read_text()[:2000]
    dls = CausalLMDataLoaders.from_texts([text], base, valid_pct=0, bs=1, seq_len=16)
    with stage("load in four bits"):
        learn = causal_lm_learner(dls, lora=8, quantize="4bit")
    with stage("one step"):
        learn.fit_steps(1)
    with stage("save merged"):
        out = learn.save_pretrained(Path(folder, "out"))
    del learn
    gc.collect()
    with stage("open in bf16"):
        load_lm(out, dtype="bf16")
    return {"stages": stages}


def sharding(data: str, repeats: int) -> None:
    "memory of one process that trains gpt2 with shard=True, among 1, 2 and 4"
    for n in (1, 2, 4):
        launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={n}"]
        print(n, run("scaling.memory_of_a_fit", launcher, data=data, model="gpt2", shard=True))


def memory_of_a_fit(data: str, model: str, **options: Any) -> dict[str, float]:
    "Over two steps of 1 × 64: the bytes of this process's weights, gradients and moments, and its own resident memory."
    import psutil
    from fastai.callback.core import Callback, CancelFitException

    from fastlm import CausalLMDataLoaders, causal_lm_learner
    from fastlm.runtime.distributed import local_shard

    def measure(cb: Callback) -> None:
        params, memory = list(cb.model.parameters()), psutil.Process().memory_info()
        moments = [value for state in cb.opt.state.values() for value in state.values() if hasattr(value, "nbytes")]
        tensors = [*params, *(p.grad for p in params if p.grad is not None), *moments]
        found["tensors_mb"] = sum(local_shard(tensor).nbytes for tensor in tensors) / 1e6
        found["private_mb"] = (memory.rss - memory.shared) / 1e6
        if cb.train_iter == 1:
            raise CancelFitException

    found: dict[str, float] = {}
    dls = CausalLMDataLoaders.from_file(Path(data, "tinyshakespeare.txt"), model, bs=1, seq_len=64)
    causal_lm_learner(dls, **options).fit_steps(2, cbs=Callback(after_step=measure))
    return found
