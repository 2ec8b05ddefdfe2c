"""What can be shown of other devices and systems without having them."""

import gc
import json
import os
import weakref
from pathlib import Path

import pytest
import torch
from fastai.callback.core import Callback
from helpers import learner, loaders, python

from fastlm import cache_size, clear_cache, load_lm
from fastlm.runtime.messages import FastlmWarning

# The largest error against the CPU, and the most waits for the device in a step.
LIMITS = dict.fromkeys(["fp32", "lines", "lora", "use", "t4"], (1e-4, 0))
LIMITS |= {"fp16": (0.01, 0), "bf16": (0.03, 0), "chats": (1e-4, 3), "preferences": (1e-4, 5)}


@pytest.mark.skipif(torch.__version__ < "2.10", reason="needs torch's backend in Python")
def test_every_path_runs_on_a_simulated_accelerator():
    done = python(
        Path(__file__).parents[1] / "support" / "simulated_job.py",
        env=os.environ | {"USE_HUB_KERNELS": "NO", "CUDA_VISIBLE_DEVICES": ""},
    )
    results = json.loads(done.stdout.splitlines()[-1])
    for name, (error, waits) in LIMITS.items():
        assert isinstance(results[name], dict), results[name]
        assert results[name]["error"] <= error and results[name]["waits"] <= waits, (name, results[name])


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


def test_importing_fastlm_leaves_transformers_model_code_unloaded():
    code = (
        "import sys, fastlm, transformers; transformers.AutoConfig; print('transformers.modeling_utils' in sys.modules)"
    )
    assert python("-c", code).stdout == python("-c", code.replace(" fastlm,", "")).stdout


def test_no_kernels_are_fetched_and_a_rate_limit_is_named(dls, monkeypatch):
    folder = learner(dls, "llama").save_pretrained("out")
    assert not getattr(load_lm(folder).model, "use_kernels", False)  # transformers 4.56 has none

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
