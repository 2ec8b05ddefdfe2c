from dataclasses import replace

import pytest
import torch
from fastai.text.all import Callback, MixedPrecision, SaveModelCallback
from helpers import Gradients, learner, loaders, needs_gpu, same, weights

from fastlm import CheckpointCallback, causal_lm_learner
from fastlm.runtime.devices import CAPABILITIES, capabilities

DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("half", ["to_fp16", "to_bf16"])
def test_half_precision_gives_nearly_the_fp32_gradients(tok, device, half):
    runs = []
    for switch in (lambda learn: learn.to_fp32(), lambda learn: getattr(learn, half)(force=True)):
        learn, seen = switch(learner(loaders(tok, device=device), accum_steps=2)), Gradients()
        learn.fit_steps(1, cbs=seen)
        runs.append(torch.cat([grad.flatten() for grad in seen.kept[0].values()]))
    assert 0 < (runs[0] - runs[1]).norm() < 0.03 * runs[0].norm()


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_bf16_with_dropout_draws_the_masks_of_fp32_on_a_cpu(tok, name):
    rates = {"attn_pdrop": 0.3, "resid_pdrop": 0.3} if name == "gpt2" else {"attention_dropout": 0.3}
    runs = []
    for switch in (lambda learn: learn.to_fp32(), lambda learn: learn.to_bf16(force=True)):
        learn, seen = switch(learner(loaders(tok, device="cpu"), name, rates)), Gradients()
        torch.manual_seed(0)
        learn.fit_steps(1, cbs=seen)
        runs.append(torch.cat([grad.flatten() for grad in seen.kept[0].values()]))
    assert 0 < (runs[0] - runs[1]).norm() < 0.03 * runs[0].norm()


@pytest.mark.parametrize("device", DEVICES)
def test_an_overflow_skips_the_step_and_lowers_the_scale(tok, device):
    learn, scales, seen = learner(loaders(tok, device=device)).to_fp16(force=True, init_scale=1024.0), [], []

    def overflow(cb):
        if cb.train_iter == 2:
            cb.lm.model.lm_head.weight.grad[0, 0] = torch.inf

    def note(cb):
        if cb.training:
            scales.append(cb.scaler.get_scale()), seen.append(weights(cb.learn))

    learn.fit_steps(5, cbs=Callback(after_backward=overflow, after_batch=note))
    assert scales == [1024, 1024, 512, 512, 512] and [same(a, b) for a, b in zip(seen, seen[1:])] == [
        False,
        True,
        False,
        False,
    ]
    assert all(p.isfinite().all() for p in learn.model.parameters())


def test_a_lasting_nan_stops_the_fit_and_overwrites_nothing(dls, tmp_path):
    def poison(cb):
        if cb.train_iter == 4:
            cb.lm.model.lm_head.weight.data.fill_(torch.nan)

    with pytest.raises(FloatingPointError, match="learning rate"):
        learner(dls).fit_steps(
            40, cbs=[Callback(before_batch=poison), CheckpointCallback("run", 2), SaveModelCallback()]
        )
    assert (
        sorted(path.stem[-1] for path in (tmp_path / "run").iterdir()) == ["1", "2"]
        and not (tmp_path / "models").exists()
    )


def test_a_cpu_without_half_precision_says_so_once(tok, monkeypatch, capsys):
    monkeypatch.setitem(CAPABILITIES, "cpu", replace(capabilities(torch.device("cpu")), half_formats=()))
    for learn in (
        learner(loaders(tok, device="cpu")).to_fp16(),
        learner(loaders(tok, device="cpu"), cbs=MixedPrecision()),
    ):
        learn.fit(1), learn.fit(1)
        assert learn.number_format == "fp32"
    assert capsys.readouterr().err.count("runs in fp32") == 2


def test_a_half_checkpoint_trains_in_fp32(dls):
    lm = learner(dls).lm
    lm.model.half()
    for model in (lm.save_pretrained("half"), lm.model):
        learn = causal_lm_learner(dls, model).to_fp16(force=True, init_scale=8.0)
        learn.fit_steps(1)
        assert {p.dtype for p in learn.model.parameters()} == {torch.float32}


def test_a_cpu_with_bf16_trains_in_it_when_asked_for_fp16_or_when_the_model_is_wide(tok, monkeypatch, capsys):
    monkeypatch.setitem(CAPABILITIES, "cpu", replace(capabilities(torch.device("cpu")), half_formats=("bf16",)))
    dls = loaders(tok, device="cpu")
    asked = learner(dls).to_fp16()
    narrow, wide = (learner(dls, "gpt2", {"n_embd": width}, precision="auto") for width in (32, 384))
    assert [learn.number_format for learn in (asked, narrow, wide)] == ["bf16", "fp32", "bf16"]
    assert capsys.readouterr().err.count("runs in bf16") == 1
    seen = set()
    wide.lm.model.transformer.h[0].mlp.register_forward_hook(lambda mlp, _, out: seen.add((mlp.training, out.dtype)))
    wide.fit_steps(1), wide.score("the cat")
    assert seen == {(True, torch.bfloat16), (False, torch.float32)}
