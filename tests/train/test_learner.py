import copy
import math
from functools import partial
from pathlib import Path

import pytest
import torch
from fastai.callback.tensorboard import TensorBoardCallback
from fastai.text.all import (
    SGD,
    Adam,
    Callback,
    CSVLogger,
    EarlyStoppingCallback,
    GradientAccumulation,
    GradientClip,
    OptimWrapper,
    Perplexity,
    ReduceLROnPlateau,
    SaveModelCallback,
    accuracy,
    load_learner,
)
from helpers import ARCHITECTURES, Fail, Gradients, learner, loaders, plain_loss, same, weights

from fastlm import CausalLMDataLoaders, SampleCallback, causal_lm_learner, clear_cache, train_tokenizer
from fastlm.kernels.loss import Sampler
from fastlm.models.layers import dropout_rates
from fastlm.runtime.messages import FastlmWarning


@pytest.mark.parametrize("name", [*ARCHITECTURES, "gemma2", "mistral", "opt", "bloom"])
@pytest.mark.parametrize("frozen", [0, -1, 2])
def test_loss_and_gradients_equal_the_plain_computation(tok, name, frozen):
    learn, seen = learner(loaders(tok, by_line=True, bs=60), name), Gradients()
    learn.freeze_to(frozen)
    model = copy.deepcopy(learn.lm.model)
    (loss := plain_loss(model, [learn.dls.one_batch()])[0]).backward()
    learn.fit(1, cbs=seen)
    assert learn.model.plain_head == (name != "gemma2") and float(learn.recorder.losses[0]) == pytest.approx(
        loss.item(), abs=1e-4
    )
    torch.testing.assert_close(
        seen.kept[0], {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    )


def test_the_loss_in_several_chunks_of_a_real_vocabulary(gpt2_tok):
    learn, seen = learner(loaders(gpt2_tok, bs=60)), Gradients()
    x, y = torch.randint(50257, (2, 24, 60), device=learn.dls.device)
    model = copy.deepcopy(learn.lm.model)
    plain_loss(model, [(x, y)])[0].backward()
    learn.fit(1, cbs=[seen, Callback(before_batch=lambda cb: vars(cb.learn).update(xb=(x,), yb=(y,)))])
    torch.testing.assert_close(seen.kept[0], {name: p.grad for name, p in model.named_parameters()})


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("by_line", [False, True])
def test_validation_equals_the_plain_computation_at_any_bs(tok, name, by_line):
    learn = learner(loaders(tok, by_line=by_line), name)
    learn.fit(1)
    loss, right = (t.item() for t in plain_loss(learn.lm.model.eval(), learn.dls.valid))
    for bs in (1, 3, 64):
        assert list(learn.validate(dl=learn.dls.valid.new(bs=bs))) == pytest.approx(
            [loss, right, math.exp(loss)], rel=1e-5
        )


def test_ties_do_not_count_as_right(dls):
    learn = learner(dls, "llama")
    learn.lm.model.lm_head.weight.data.zero_()
    assert learn.validate()[1] == pytest.approx(plain_loss(learn.lm.model, dls.valid)[1].item())


@pytest.mark.parametrize("how", [{"accum_steps": 4}, {"cbs": GradientAccumulation(8)}])
def test_accumulation_equals_a_large_batch(tok, how):
    runs = []
    for bs, options in [(8, {}), (2, how)]:
        learn, seen = learner(loaders(tok, by_line=True, bs=bs), opt_func=SGD, **options), Gradients()
        learn.fit_one_cycle(1, 0.1, cbs=seen)
        runs.append((seen.kept, learn.recorder.losses, weights(learn)))
    assert len(runs[1][0]) == 8  # 60 rows: the last, partial step is taken
    torch.testing.assert_close(*runs, atol=1e-5, rtol=1e-4)


def test_logits_exist_only_when_asked_for(dls):
    def widest(logits, y):
        return logits.shape[-1]

    def smoothed(logits, y):
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), y.flatten(), label_smoothing=0.5)

    plain, calls = learner(dls), []
    plain.lm.model.lm_head.register_forward_hook(lambda *_: calls.append(1))
    plain.fit(1)
    assert not calls and plain.model(dls.one_batch()[0]).shape == (4, 32, 300)
    own = causal_lm_learner(dls, plain.lm.model, loss_func=smoothed, metrics=[accuracy, Perplexity(), widest])
    ours, theirs = plain.validate(), own.validate()
    assert list(theirs[1:]) == pytest.approx([*ours[1:], 300], rel=1e-5) and theirs[0] > ours[0] + 0.01
    own.fit(1)


@pytest.mark.parametrize("name", ["gpt2", "llama", "neox"])
@pytest.mark.parametrize("opt_func", [None, Adam, partial(OptimWrapper, opt=torch.optim.AdamW)])
def test_groups_and_freezing(dls, name, opt_func):
    learn = learner(dls, name, opt_func=opt_func)
    learn.fit(1, slice(1e-5, 1e-3))
    rates, grouped = (
        [hyper["lr"] for hyper in learn.opt.hypers],
        [id(p) for group in learn.opt.param_lists for p in group],
    )
    assert (
        len(rates) >= 4 and rates == sorted(set(rates)) and sorted(grouped) == sorted(map(id, learn.model.parameters()))
    )
    before = weights(learn)
    learn.freeze()
    learn.fit(1)
    changed = {name.split(".")[-2] for name, p in weights(learn).items() if not torch.equal(p, before[name])}
    assert len(changed) == 2 and changed <= {"wte", "wpe", "embed_tokens", "lm_head", "embed_in", "embed_out"}


def test_norms_and_biases_do_not_decay(dls):
    learn = learner(dls, "llama", loss_func=lambda logits, y: logits.sum() * 0)
    before = weights(learn)
    learn.fit(1, 0.1, wd=0.5)
    assert all(torch.equal(p, before[name]) == (p.ndim < 2) for name, p in weights(learn).items())


@pytest.mark.parametrize(
    ("options", "length"), [({"grad_clip": 0.01}, 0.01), ({"grad_clip": 0.01, "cbs": GradientClip(0.05)}, 0.05)]
)
def test_clipping(dls, options, length):
    learn = learner(loaders(dls.tokenizer, bs=99), opt_func=SGD, wd=0.0, **options)
    before = weights(learn)
    learn.fit(1, 1.0)
    assert torch.cat([(p - before[name]).flatten() for name, p in weights(learn).items()]).norm() == pytest.approx(
        length, rel=1e-2
    )


def test_drop_mult_scales_the_model_and_not_its_config(dls):
    for name, key in [("gpt2", "attn_pdrop"), ("llama", "attention_dropout")]:
        learn = learner(dls, name, {key: 0.2}, drop_mult=0.5)
        learn.fit(1)
        assert max(getattr(module, attribute) for _, module, attribute in dropout_rates(learn.model)) == 0.1
        assert f'"{key}": 0.2' in (learn.save_pretrained(name) / "config.json").read_text()


@pytest.mark.parametrize("name", ["gpt2", "llama", "neox"])
def test_attention_in_blocks_equals_the_plain_one_as_dropout_vanishes(tok, name):
    key, runs = "attn_pdrop" if name == "gpt2" else "attention_dropout", []
    for rate, kind in [(1e-9, "sdpa"), (0.0, "eager")]:
        settings, options = {key: rate, "max_position_embeddings": 150}, {"attn_implementation": kind}
        learn, seen = (
            learner(loaders(tok, seq_len=150, device="cpu"), name, settings, model_kwargs=options),
            Gradients(),
        )
        used = Callback(before_step=lambda cb: runs.append(cb.lm.model.config._attn_implementation))
        learn.fit_steps(1, cbs=[seen, used])
        runs.append(seen.kept)
        assert learn.lm.model.config._attn_implementation == kind
    assert runs[::2] == ["fastlm_blocks", "eager"]
    torch.testing.assert_close(runs[1], runs[3])


@pytest.mark.parametrize("options", [{"grad_checkpoint": True}, {"compile": {"backend": "aot_eager"}}])
def test_options_that_leave_the_mathematics_alone(tok, options):
    runs, dropout = [], {"attn_pdrop": 0.2, "resid_pdrop": 0.2} if "grad_checkpoint" in options else {"n_layer": 1}
    for chosen in ({}, options):
        learn, seen = learner(loaders(tok), settings=dropout, **chosen), Gradients()
        learn.fit_steps(1, cbs=seen)
        runs.append(seen.kept)
    torch.testing.assert_close(*runs)
    assert same(weights(causal_lm_learner(learn.dls, learn.save_pretrained("out"))), weights(learn))
    learn.export()


def test_the_sampled_softmax_trains_and_validates_exactly(dls):
    learn = learner(dls, sampled_softmax=True)
    assert learn.objective.sampler.common.all()
    learn.objective.sampler, before = Sampler(torch.zeros(300), 10, 20), learn.validate()[0]
    learn.fit(3)
    assert (
        learn.validate()[0] == pytest.approx(plain_loss(learn.lm.model.eval(), dls.valid)[0].item(), abs=1e-5)
        and learn.validate()[0] < before - 0.5
    )


def test_lr_find_changes_nothing_even_if_interrupted(dls):
    learn = learner(dls, accum_steps=2)
    before = weights(learn)
    assert 1e-6 < learn.lr_find(num_it=30).valley < 0.1 and len(learn.recorder.lrs) == 30
    with pytest.raises(KeyboardInterrupt), learn.added_cbs(Fail(20, KeyboardInterrupt())):
        learn.lr_find(num_it=30)
    assert same(before, weights(learn)) and dls.train.passes == 0 and not Path("models").exists()


def test_stock_callbacks(dls):
    learn = learner(dls, cbs=[SaveModelCallback(), CSVLogger()])
    learn.fit(
        9,
        1e-2,
        cbs=[
            EarlyStoppingCallback(min_delta=9, patience=2),
            ReduceLROnPlateau(min_delta=9),
            TensorBoardCallback("runs"),
        ],
    )
    assert (
        len(learn.recorder.values) == 3
        and learn.recorder.lrs[-1] == pytest.approx(1e-3)
        and list(Path("runs").iterdir())
    )
    assert learn.validate()[0] == pytest.approx(min(row[1] for row in learn.recorder.values))
    assert len(learn.csv_logger.read_log()) == 3
    learn.fit_one_cycle(2, start_epoch=1)
    learn.recorder.plot_loss(), learn.recorder.plot_sched()
    assert len(learn.recorder.values) == 1


@pytest.mark.parametrize("rank", [4, 128])
def test_the_default_rate_of_adapters_is_the_same_at_every_rank(dls, rank):
    assert causal_lm_learner(dls, learner(dls).save_pretrained("base"), lora=rank).lr == 1e-3


def test_default_rates_suit_a_pretrained_model(dls):
    learn = causal_lm_learner(dls, learner(dls).save_pretrained("base"))
    for fit in (learn.fit, learn.fit_one_cycle, learn.fine_tune, learn.fit_flat_cos):
        fit(1)
        assert 5e-5 < max(learn.recorder.lrs) <= 2e-4
    assert "Total params: 18,976" in learn.summary()


def test_fit_steps_counts_optimizer_steps(dls):
    learn, seen = learner(dls, accum_steps=2), Gradients()
    learn.fit_steps(11, 1e-2, valid_every=4, cbs=seen)
    assert len(seen.kept) == 11 and learn.recorder.iters == [4, 8, 11] and learn.recorder.lrs[-1] < 1e-3
    with pytest.warns(FastlmWarning, match="no optimizer step"):
        learn.fit(0)


def test_an_interrupted_fit_leaves_nothing_behind(dls, capsys):
    learn = learner(dls).to_fp16(force=True)
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1, cbs=Callback(after_loss=lambda _: (_ for _ in ()).throw(KeyboardInterrupt())))
    assert (
        not torch.is_autocast_enabled("cpu")
        and learn.logger is print
        and all(p.grad is None for p in learn.model.parameters())
    )
    learn.to_fp32().fit(2)
    out = capsys.readouterr().out
    assert out.count("valid_loss") == 2 and "█" not in out and "\r" not in out


def test_running_out_of_memory_says_what_to_change(dls):
    with pytest.raises(torch.OutOfMemoryError, match="bs=4.*accum_steps.*grad_checkpoint"):
        learner(dls).fit(1, cbs=Fail(0, torch.OutOfMemoryError("oom")))


def test_samples_do_not_change_training(tok, capsys):
    runs = [learner(loaders(tok), settings={"resid_pdrop": 0.2}) for _ in range(2)]
    for learn, cbs in zip(runs, [None, SampleCallback(["the"], 2, max_new_tokens=3)]):
        torch.manual_seed(1)
        learn.fit_steps(5, cbs=cbs)
    assert same(*map(weights, runs)) and capsys.readouterr().out.count("] the") == 2


def test_eos_is_learned_in_padded_rows():
    docs = ["a", "b c d e"]
    learn = learner(
        CausalLMDataLoaders.from_texts(docs, train_tokenizer(docs, kind="char"), docs, by_line=True),
        settings={"n_layer": 1},
    )
    learn.fit_steps(120, 2e-2)
    assert set(learn.generate("", 30, 0.5, n=12, seed=0)) == set(docs)


def test_get_preds_and_top_losses(dls, monkeypatch):
    learn = learner(dls)
    probabilities, y = learn.get_preds()
    losses = torch.nn.functional.nll_loss(probabilities.log().mT, y, reduction="none").sum(1) / (y != -100).sum(1)
    assert [passage.loss for passage in learn.top_losses(2)] == pytest.approx(losses.topk(2).values.tolist(), abs=1e-4)
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 1000}))
    with pytest.raises(MemoryError, match="would need.*validate"):
        learn.get_preds()


def test_load_refuses_what_does_not_belong(tok, dls):
    learn = learner(dls)
    learn.fit(1)
    learn.save("a")
    again = learner(loaders(tok)).load("a")
    again.dls.train.passes = 1
    for each in (learn, again):
        each.fit(1)
    assert same(weights(learn), weights(again))
    other = CausalLMDataLoaders.from_texts(["the dog"], tok, ["a"])
    for stranger, what in [
        (learner(loaders(train_tokenizer(["abc"], kind="char"))), "vocabulary size.*300.*5"),
        (learner(dls, settings={"n_inner": 8}), "model shape"),
        (learner(other), "corpus"),
    ]:
        with pytest.raises(ValueError, match=what):
            stranger.load("a")
    learner(other).load("a", with_opt=False)


@pytest.mark.filterwarnings("ignore:load_learner")
def test_export_holds_no_text_and_a_failed_one_costs_nothing(tok, tmp_path):
    learn = learner(loaders(tok, cache_dir=tmp_path / "cache"))
    learn.fit(1)
    optimizer = learn.opt
    with pytest.raises(RuntimeError):
        learn.export("no/such/folder.pkl")
    learn.export()
    assert learn.opt is optimizer and len(learn.dls.train)
    clear_cache()
    assert str(tmp_path).encode() not in Path("export.pkl").read_bytes()
    loaded = load_learner("export.pkl")
    assert loaded.generate("the", 9, 0) == learn.generate("the", 9, 0)
    with pytest.raises(ValueError, match="hold no text"):
        loaded.validate()
    loaded.dls = loaders(tok)
    loaded.fit(1)


def test_the_fused_update_equals_torchs_clipped_adamw(tok):
    learn = learner(loaders(tok, bs=99), grad_clip=0.1, wd=0.0)
    model = copy.deepcopy(learn.lm.model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, (0.9, 0.99), eps=1e-3, weight_decay=0)
    for _ in range(3):
        plain_loss(model, learn.dls.train)[0].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step(), optimizer.zero_grad()
    learn.create_opt()
    learn.opt.set_hyper("eps", 1e-3)  # large enough for the gradient's size to matter
    learn.fit(3, 1e-2)
    torch.testing.assert_close(weights(learn), dict(model.named_parameters()))
