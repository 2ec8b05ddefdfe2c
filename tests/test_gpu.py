"""What only a GPU can show. `make gpu-check` runs these tests."""

import os

import pytest
import torch
from fastai.text.all import Callback
from helpers import ARCHITECTURES, LINES, TEXT, Fail, Gradients, learner, loaders, needs_gpu, python
from torch.nn.utils import parameters_to_vector

from fastlm import GRPO, CausalLMDataLoaders, CheckpointCallback, Graded, causal_lm_learner, chrf, load_lm, token_f1
from tests.models.test_families import FAMILIES, published
from tests.tokens.test_chats import FAQ, chats

pytestmark = needs_gpu
RECORDS = [{"prompt": line[:9], "completion": line[-6:]} for line in LINES]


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


def test_a_real_lack_of_memory_ends_at_the_same_gradients(gpt2_tok, capsys):
    def gradients(bs, **options):
        dls = CausalLMDataLoaders.from_texts([TEXT] * 400, gpt2_tok, [TEXT], bs=bs, seq_len=64, seed=0)
        seen = Gradients()
        learner(dls, settings={"n_embd": 512, "n_layer": 8}, **options).fit_steps(1, cbs=seen)
        return seen.kept[0]

    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(3e9 / torch.cuda.get_device_properties(0).total_memory)
    try:
        torch.testing.assert_close(gradients(1024), gradients(16, accum_steps=64), atol=1e-4, rtol=1e-3)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert capsys.readouterr().err.count("Memory ran out") == 1


@pytest.mark.parametrize("options", [{}, {"quantize": "4bit"}])
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_frozen_base_is_in_half_and_its_adapter_reopens(tok, precision, options):
    learner(loaders(tok), "llama", {"hidden_size": 64}).save_pretrained("base", dtype="bf16")
    learn = causal_lm_learner(loaders(tok), "base", lora=4, precision=precision, **options)
    learn.fit_steps(3)
    lm = load_lm(learn.save_pretrained("adapter", adapter_only=True))
    for model in (learn.lm.model, lm.model):
        assert {p.device.type for p in model.parameters()} == {"cuda"}
        assert torch.float32 not in {p.dtype for name, p in model.named_parameters() if "lora_" not in name}
    assert lm.evaluate(TEXT[:200]).loss == pytest.approx(learn.evaluate(TEXT[:200]).loss, abs=0.02)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_answers_replay_rewards_and_the_review(tok, precision):
    dls = CausalLMDataLoaders.from_chats(RECORDS, tok)
    first = learner(dls, "llama", {"max_position_embeddings": 128}, precision=precision)
    first.fit_steps(30)
    base = first.save_pretrained("base")
    assert first.answer(["a", "the cat"], choices=["cat", "dog"])[0] in ("cat", "dog")
    learn = causal_lm_learner(
        dls, base, precision=precision, lora=2, replay=True, metrics=Graded(token_f1, max_new_tokens=8)
    )
    learn.fit_steps(3)
    assert learn.review().grades_before
    prompts = CausalLMDataLoaders.from_prompts(RECORDS, tok, bs=2)
    learn = causal_lm_learner(prompts, base, precision=precision, objective=GRPO(chrf, max_new_tokens=8, beta=0.1))
    learn.fit_steps(3)
    assert 0 <= learn.validate()[1] <= 1


@pytest.mark.parametrize("kind", ["text", "chats", "rewards"])
@pytest.mark.parametrize("options", [{}, {"lora": 2}])
def test_a_resumed_fit_ends_near_an_unbroken_one(tok, kind, options):
    def fit(*cbs):
        torch.manual_seed(0)
        dls, objective = loaders(tok), {}
        if kind == "chats":
            dls = CausalLMDataLoaders.from_chats(RECORDS, tok, seed=0)
        if kind == "rewards":
            dls = CausalLMDataLoaders.from_prompts(RECORDS, tok, bs=2, seed=0)
            objective = {"objective": GRPO(chrf, max_new_tokens=8), "replay": True}
        learn = causal_lm_learner(dls, "base", precision="fp32", **objective, **options)
        learn.fit_steps(6, 1e-2, cbs=list(cbs))
        return parameters_to_vector(learn.lm.model.parameters()).detach()

    first = learner(CausalLMDataLoaders.from_chats(RECORDS, tok), settings={"resid_pdrop": 0.1})
    first.save_pretrained("base")
    with pytest.raises(RuntimeError, match="crash"):
        fit(CheckpointCallback("run", 2), Fail(3))
    resumed, unbroken = fit(CheckpointCallback("run", 2), Fail(4)), fit()
    # Adam makes a whole step of a gradient that is only rounding, so a few weights may differ.
    assert resumed.isclose(unbroken, atol=1e-5).float().mean() > 0.99


@pytest.mark.filterwarnings("ignore:The experts", "ignore:.* answers were cut")
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_with_the_gpus_defaults_is_near_the_cpu(tok, name):
    published(name, tok)
    losses, gradients = [], []
    for device in ("cpu", "cuda"):
        learn, seen = causal_lm_learner(chats(FAQ[:6], tok, device=device), "base"), Gradients()
        learn.fit(1, cbs=seen)
        losses.append(learn.evaluate(TEXT[:99]).loss)
        gradients.append(parameters_to_vector(seen.kept[0].values()).cpu())
    assert losses[1] == pytest.approx(losses[0], abs=0.02)
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99
    assert len(learn.answer(["a", "the cat sat"], max_new_tokens=3)) == 2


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
