"""What only a GPU can show. They skip without one."""

import os

import pytest
import torch
from fastai.text.all import Callback
from helpers import ARCHITECTURES, TEXT, Gradients, learner, loaders, needs_gpu, python

from fastlm import CausalLMDataLoaders, load_lm

pytestmark = needs_gpu


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("by_line", [False, True])
def test_a_step_does_not_wait_for_the_gpu(tok, name, precision, by_line):
    def watch(cb):  # from the second step on, the making of the next batch included
        torch.cuda.set_sync_debug_mode("error" if cb.training and 0 < cb.train_iter < 5 else 0)

    learn = learner(loaders(tok, by_line=by_line), name, precision=precision, accum_steps=2)
    try:
        with learn.no_bar():  # the bar reads the loss four times a second
            learn.fit_steps(6, cbs=Callback(before_batch=watch))
    finally:
        torch.cuda.set_sync_debug_mode(0)
    assert learn.dls.train.pin_memory and all(loss.is_cpu for loss in learn.recorder.losses)


@pytest.mark.parametrize("options", [{}, {"compile": True}, {"grad_checkpoint": True}])
def test_the_gpu_gives_the_cpus_gradients_and_figures(tok, options):
    runs = []
    for device, extra in [("cpu", {}), ("cuda", options)]:
        learn, seen = learner(loaders(tok, device=device), precision="fp32", **extra), Gradients()
        learn.fit_steps(2, cbs=seen)
        runs.append([seen.kept[0], torch.tensor(list(learn.final_record[:2]))])
    torch.testing.assert_close(*runs, check_device=False, atol=1e-4, rtol=1e-3)


def test_a_real_lack_of_memory_names_the_remedy_which_then_works(gpt2_tok):
    def fit(**options):
        dls = CausalLMDataLoaders.from_texts([TEXT] * 400, gpt2_tok, [TEXT], bs=options.pop("bs"), seq_len=64)
        learner(dls, settings={"n_embd": 512, "n_layer": 8}, **options).fit_steps(1)

    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(3e9 / torch.cuda.get_device_properties(0).total_memory)
    try:
        with pytest.raises(torch.OutOfMemoryError, match="Lower bs to 512 and double accum_steps"):
            fit(bs=1024)
        fit(bs=16, accum_steps=64)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_what_a_gpu_stored_opens_without_one(tok):
    learn = learner(loaders(tok), precision="auto")
    learn.fit_steps(2)
    assert learn.number_format in ("bf16", "fp16")
    learn.export(), learn.save_pretrained("out")
    code = (
        "from fastai.learner import load_learner; from fastlm import load_lm\n"
        "print(*(lm.evaluate('the cat sat').loss for lm in (load_learner('export.pkl').lm, load_lm('out'))))"
    )
    found = python("-c", code, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}).stdout.split()
    assert [*map(float, found)] == pytest.approx([load_lm("out").evaluate("the cat sat").loss] * 2, abs=1e-4)
