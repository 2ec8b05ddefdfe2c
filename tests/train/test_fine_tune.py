"""`fine_tune()` with no arguments: it stops by itself, on its best weights, and resumes exactly."""

import os
import signal
import time

import pytest
import torch
from fastai.callback.core import Callback
from helpers import LINES, Fail, learner, loaders, same, weights

from fastlm import GRPO, CausalLMDataLoaders, CheckpointCallback, Graded, causal_lm_learner
from fastlm.data.layouts import row_length
from fastlm.train.fine_tune import plan_for

LABELLED = [{"question": line[:20], "answer": ["it sat", "a dog"]["cat" in line[:20]]} for line in LINES]
PAIRS = [{"prompt": line[:9], "chosen": "the cat", "rejected": "a dog"} for line in LINES]
TINY = {"n_layer": 1, "resid_pdrop": 0.1}


@pytest.fixture
def base(dls):
    learn = learner(dls, settings=TINY)
    learn.fit(1)
    return learn.save_pretrained("base")


def tuner(dls, base, **options):
    torch.manual_seed(0)
    return causal_lm_learner(dls, base, **{"lr": 3e-2} | options)


def valid_losses(learn):
    return [row["valid_loss"] for row in learn.recorder.rows]


@pytest.mark.parametrize("options", [{}, {"lora": 2}])
def test_it_stops_by_itself_and_ends_on_its_best_weights(dls, base, options, capsys):
    learn = tuner(dls, base, **options)
    before = learn.validate()[0]
    learn.fine_tune()
    losses = valid_losses(learn)
    assert learn.validate()[0] == pytest.approx(min(losses))
    assert min(losses) < before
    assert learn.recorder.rows[-1]["step"] < plan_for(len(dls.train_ds), 9, dls.bs).total
    best_step = learn.recorder.rows[losses.index(min(losses))]["step"]
    assert f"kept the weights of step {best_step}: from validation loss {before:.4f}" in capsys.readouterr().err


@pytest.mark.parametrize("epochs", [None, 2])
def test_it_never_ends_worse_than_it_began(dls, base, epochs, capsys):
    learn = tuner(dls, base, lr=30.0)
    before = weights(learn)
    learn.fine_tune(epochs)
    assert same(weights(learn), before)
    assert "No weights validated better" in capsys.readouterr().err


def test_with_validations_far_apart_it_waits_for_two(dls, base):
    learn = tuner(dls, base, lr=1e-9)
    every = 3 * plan_for(len(dls.train_ds), len(dls.valid_ds), dls.bs).every
    learn.fine_tune(valid_every=every)
    assert [row["step"] for row in learn.recorder.rows] == [every, 2 * every, 3 * every]


def test_with_nothing_to_validate_it_chooses_the_length_alone(tok, base, capsys):
    dls = CausalLMDataLoaders.from_texts(LINES, tok, valid_pct=0, bs=2, seq_len=16)
    learn = tuner(dls, base)
    learn.fine_tune()
    assert len(learn.recorder.losses) == 2 * len(dls.train)
    assert "Nothing validates" in capsys.readouterr().err


def test_labels_are_chosen_by_their_grade(tok, base):
    learn = tuner(CausalLMDataLoaders.from_labels(LABELLED[:54], tok, LABELLED[54:], seq_len=64), base)
    learn.fine_tune()
    assert learn.grade(choices=False).mean == max(row["exact_match"] for row in learn.recorder.rows) > 0.5
    assert [metric.name for metric in learn.metrics] == ["accuracy", "perplexity"]


def test_a_better_grade_outranks_a_lower_loss(tok, base):
    def likes_the_first_validation(answer, reference):
        return float(learn.current_fit is not None and learn.epoch == 0)

    dls = CausalLMDataLoaders.from_labels(LABELLED[:54], tok, LABELLED[54:], seq_len=64)
    learn = tuner(dls, base, lr=3e-3, metrics=Graded(likes_the_first_validation))
    learn.fine_tune()
    first, *later = valid_losses(learn)
    assert min(later) < first
    assert learn.validate()[0] == pytest.approx(first)


def test_json_is_chosen_by_its_grade(tok, base):
    rows = [{"question": f"cat {i}", "answer": {"a": i % 2}} for i in range(8)]
    learn = tuner(CausalLMDataLoaders.from_chats(rows, tok, rows[:4], seq_len=64), base)
    learn.fine_tune()
    assert learn.lm.labels == []
    assert learn.grade().mean == max(row["same_json"] for row in learn.recorder.rows) > 0


def test_steps_on_labels_accumulate_to_sixteen_rows(tok, base, capsys):
    dls, sizes = CausalLMDataLoaders.from_labels(LABELLED * 3, tok, valid_pct=0, bs=4, seq_len=64), set()
    tuner(dls, base).fine_tune(cbs=Callback(after_pred=lambda cb: sizes.add(len(cb.xb[0]))))
    assert "steps of 16 texts" in capsys.readouterr().err
    assert max(sizes) == 4


@pytest.mark.parametrize("constructor", ["from_labels", "from_chats"])
def test_it_trains_on_the_rows_as_they_are(tok, base, constructor):
    rows = [{"question": f"ZIP {n * 1237} valid?", "answer": ["no", "yes"][n > 8]} for n in range(1, 41)]
    dls, seen = getattr(CausalLMDataLoaders, constructor)(rows, tok, valid_pct=0), set()

    def note(cb):
        for x, y in zip(cb.xb[0], cb.yb[0]):
            seen.add(tuple(x[: row_length(y)].tolist()))

    tuner(dls, base).fine_tune(cbs=Callback(after_pred=note))
    assert seen == {tuple(x.tolist()) for x, _ in dls.train_ds}


def test_preferences_are_learned(tok, base):
    learn = tuner(CausalLMDataLoaders.from_preferences(PAIRS[:20], tok, PAIRS[60:]), base)
    learn.fine_tune()
    assert learn.validate()[1] == 1


def test_where_it_cannot_choose_it_says_what_to_pass(tok, dls):
    prompts = CausalLMDataLoaders.from_prompts(LINES[:9], tok, ["a"])
    with pytest.raises(ValueError, match=r"fit_steps\(100\)"):
        learner(prompts, objective=GRPO(lambda answer, reference: 1)).fine_tune()
    with pytest.raises(ValueError, match="takes the place of epochs"):
        learner(dls).fine_tune(2, minutes=1)


@pytest.fixture
def ticking(monkeypatch):
    "A callback under which each batch takes one second, and nothing else takes any time."
    now = [0.0]

    def read():
        now[0] += 1e-6
        return now[0]

    def tick(_):
        now[0] += 1

    monkeypatch.setattr(time, "perf_counter", read)
    return lambda: Callback(after_pred=tick)


def test_minutes_end_on_time_with_the_rate_decayed(tok, base, ticking):
    dls = CausalLMDataLoaders.from_texts([" ".join(LINES[:60] * 9)], tok, LINES[60:], bs=2, seq_len=16)
    learn = tuner(dls, base, cbs=ticking())
    learn.fine_tune(minutes=2)
    assert 108 <= time.perf_counter() <= 126
    assert learn.recorder.lrs[-1] < 0.1 * max(learn.recorder.lrs)


@pytest.mark.parametrize(("minutes", "inner", "is_sampled"), [(0.01, 8, True), (0.01, 50_000, False), (0.5, 8, False)])
def test_the_softmax_is_sampled_for_a_large_head_and_little_time(gpt2_tok, ticking, capsys, minutes, inner, is_sampled):
    dls = CausalLMDataLoaders.from_texts([" ".join(LINES[:60] * 9)], gpt2_tok, LINES[60:], bs=2, seq_len=16)
    first = learner(dls, settings={"n_layer": 1, "n_embd": 8, "n_inner": inner})
    first.fit_steps(1)
    n_trained = set()  # the rows of the head that have a gradient, in each step

    def count_rows(cb):
        n_trained.add(int(cb.lm.model.lm_head.weight.grad.any(1).sum()))

    learn = tuner(dls, first.save_pretrained("base"), cbs=ticking())
    learn.fine_tune(minutes=minutes, cbs=Callback(before_step=count_rows))
    assert max(n_trained) < 7000 if is_sampled else min(n_trained) > 50_000
    assert learn.lm.card_facts.settings["sampled_softmax"] == is_sampled
    assert ("sampled softmax" in capsys.readouterr().err) == is_sampled
    assert learn.objective.sampler is None


def test_a_run_that_reaches_its_end_still_stays_near_its_start(tok, base, ticking):
    dls = CausalLMDataLoaders.from_texts([" ".join(LINES[:60] * 9)], tok, LINES[60:], bs=2, seq_len=16)
    learn, last = tuner(dls, base, lr=3e-3, cbs=ticking()), {}
    start = weights(learn)
    learn.fine_tune(minutes=1, valid_every=1000, cbs=Callback(after_train=lambda _: last.update(weights(learn))))
    torch.testing.assert_close(weights(learn), {name: start[name].lerp(last[name], 0.75) for name in start})
    assert not same(last, start)


@pytest.mark.parametrize("minutes", [None, 0.5])
def test_a_resumed_run_is_the_same_run(tok, base, minutes, ticking):
    def run(folder, *cbs):
        learn = tuner(loaders(tok), base, cbs=[CheckpointCallback(folder, 7), *cbs])
        learn.fine_tune(minutes=minutes)
        return learn

    straight = run("straight", ticking())
    with pytest.raises(RuntimeError, match="crash"):
        run("run", ticking(), Fail(9))
    for resumed in (run("run"), run("run", Fail(0))):  # on a far quicker machine, and then once it has finished
        assert same(weights(resumed), weights(straight))
        assert valid_losses(resumed) == valid_losses(straight)


@pytest.mark.parametrize("training", [True, False])
def test_ctrl_c_leaves_the_best_weights_and_a_checkpoint_that_resumes(tok, base, training):
    def interrupt(cb):
        if len(cb.recorder.rows) == 2 and cb.training == training:
            os.kill(os.getpid(), signal.SIGINT)

    straight, learn, resumed = (tuner(loaders(tok), base) for _ in range(3))
    torch.manual_seed(0)
    straight.fine_tune()
    torch.manual_seed(0)
    with pytest.raises(KeyboardInterrupt):
        learn.fine_tune(cbs=[CheckpointCallback("run"), Callback(after_pred=interrupt)])
    assert learn.validate()[0] == pytest.approx(min(valid_losses(learn)))
    resumed.fine_tune(cbs=CheckpointCallback("run"))
    assert same(weights(resumed), weights(straight))


def test_a_fit_that_ends_past_its_best_names_fine_tune(tok, capsys):
    dls = CausalLMDataLoaders.from_texts(LINES[:6], tok, LINES[60:], seq_len=16)
    learner(dls, settings={"n_layer": 1, "n_embd": 32}).fit_steps(80, 2e-2, valid_every=8)
    assert "fine_tune()" in capsys.readouterr().err
