"""What can be shown of other devices and systems without having them."""

import gc
import io
import json
import os
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from fastai.callback.core import Callback
from helpers import learner, loaders, python

from fastlm import CausalLMDataLoaders, cache_size, clear_cache, load_lm
from fastlm.runtime.devices import is_out_of_memory
from fastlm.runtime.messages import FastlmWarning

# The largest error against the CPU. Then, for a step or a token, the most waits for the device, copies to it and
# operations on it; the last have a fifth to spare for other versions of transformers.
LIMITS = {
    "fp32": (1e-4, 0, 2, 430),
    "fp16": (0.01, 0, 2, 320),
    "bf16": (0.03, 0, 2, 430),
    "t4": (1e-4, 0, 2, 370),
    "lines": (1e-4, 0, 2, 270),
    "lora": (1e-4, 0, 2, 270),
    "chats": (1e-4, 1, 5, 300),
    "preferences": (1e-4, 2, 6, 360),
    "replay": (0, 3, 13, 900),
    "token": (0, 2, 1, 140),
    "use": (1e-4, 0, 0, 0),
} | dict.fromkeys(["frozen", "full", "own head", "biases"], (0, 0, 0, 0))


@pytest.mark.skipif(torch.__version__ < "2.10", reason="needs torch's backend in Python")
def test_every_path_runs_on_a_simulated_accelerator():
    done = python(
        Path(__file__).parents[1] / "support" / "simulated_job.py",
        env=os.environ | {"USE_HUB_KERNELS": "NO"},
    )
    results = json.loads(done.stdout.splitlines()[-1])
    for name, limits in LIMITS.items():
        assert isinstance(results[name], dict), results[name]
        for figure, limit in zip(["error", "waits", "copies", "operations"], limits):
            assert results[name].get(figure, 0) <= limit, (name, results[name])
    assert results["operations"]["ours"] < results["operations"]["plain"]
    assert results["roomy"]["copies"] < 0.1  # figures, and no weights
    assert 1 <= results["tight"]["copies"] < 1.1 + results["tight"]["validations"]  # the start, and each better one
    for figure in ("waits", "copies", "operations"):
        assert results["token of many rows"][figure] == results["token"][figure] > 0


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, lambda _: RuntimeError("MPS backend out of memory")])
def test_running_out_of_memory_frees_the_step_for_the_next_try(dls, error):
    def fail(cb):
        held.append(weakref.ref(cb.current_step.prediction.hidden))
        raise error("oom")

    learn, held = learner(dls), []
    with pytest.raises(torch.OutOfMemoryError, match="Even one row does not fit") as caught:
        learn.fit(1, cbs=Callback(after_pred=fail))
    gc.collect()
    assert caught.value.__context__ is None and held[0]() is None


@pytest.mark.parametrize(
    "message, expected",
    [
        ("DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes.", True),
        ("Invalid buffer size: 19.31 GB", True),
        ("could not create a primitive", True),
        ("could not create a primitive descriptor for the matmul primitive", False),
    ],
)
def test_each_platforms_words_for_no_memory_are_known(message, expected):
    assert is_out_of_memory(RuntimeError(message)) == expected


def test_decoding_fits_the_free_memory_and_remembers_what_did_not(dls, monkeypatch):
    def at_most_four(_, inputs):
        sizes.append(len(inputs[0]))
        if len(inputs[0]) > 4:
            raise torch.OutOfMemoryError

    lm, sizes = learner(dls).lm, []
    lm.model.get_input_embeddings().register_forward_pre_hook(at_most_four)
    prompts = [[i, 1] for i in range(16)]
    lm.generate(list(map(lm.tokenizer.decode, prompts)), 3, temperature=0)
    assert max(sizes) > 4
    sizes.clear()
    lm.generate(list(map(lm.tokenizer.decode, prompts)), 3, temperature=0)
    assert max(sizes) == 4
    sizes.clear()
    monkeypatch.setattr("fastlm.lm.decoder.free_memory", lambda _: 1000)
    lm.generate(["a", "the"], 3, temperature=0)
    assert max(sizes) == 1
    monkeypatch.setattr("fastlm.lm.decoder.free_memory", lambda _: 1 << 50)
    lm.generate(list(map(lm.tokenizer.decode, prompts)), 3, temperature=0)
    assert max(sizes) > 4


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")) or os.name == "nt", reason="needs a shell, and no GPU")
def test_a_card_that_torch_cannot_use_is_named_once(tmp_path):
    (smi := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Tesla T4'\n")
    smi.chmod(0o755)
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    code = "from fastlm.runtime.devices import best_device; best_device(); best_device()"
    done = python("-c", code, env=env | {"PATH": f"{tmp_path}{os.pathsep}{env['PATH']}"})
    assert done.stderr.count("has an NVIDIA GPU") == 1


@pytest.mark.filterwarnings("ignore:.*were cut")
def test_results_print_to_a_pipe_on_windows(tok, monkeypatch):
    learn = learner(CausalLMDataLoaders.from_chats([{"question": f"日本 {i}", "answer": "語"} for i in range(9)], tok))
    results = [learn.review(max_tokens=64), learn.grade(), learn.score("日本"), learn.top_losses(1)]
    monkeypatch.setattr("sys.stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    print(*results)
    assert b"\\u65e5" in pipe.buffer.getvalue()


def test_importing_fastlm_leaves_transformers_model_code_unloaded():
    code = (
        "import sys, fastlm, transformers; transformers.AutoConfig; print('transformers.modeling_utils' in sys.modules)"
    )
    assert python("-c", code).stdout == python("-c", code.replace(" fastlm,", "")).stdout


def test_no_kernels_are_fetched_and_a_rate_limit_is_named(dls, monkeypatch):
    folder = learner(dls, "llama").save_pretrained("out")
    assert not load_lm(folder).model.use_kernels

    def limited(*_, **__):
        cause = OSError("429")
        cause.response = type("Response", (), {"status_code": 429})
        raise OSError("We couldn't connect") from cause

    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", limited)
    with pytest.raises(OSError, match="rate limit"):
        load_lm("some/model")


def test_a_pack_that_cannot_be_deleted_as_on_windows_is_kept_and_named(tok, monkeypatch):
    def refuse(path, missing_ok=False, unlink=Path.unlink):
        if path.suffix == ".pack":
            raise PermissionError(13, "in use")
        unlink(path, missing_ok)

    loaders(tok)
    monkeypatch.setattr(Path, "unlink", refuse)
    with pytest.warns(FastlmWarning, match="still use"):
        clear_cache()
    for pack in Path("cache").rglob("*.pack"):
        pack.write_bytes(b"!" + pack.read_bytes()[1:])
    size = cache_size()
    assert len(loaders(tok).train) and cache_size() == 2 * size
