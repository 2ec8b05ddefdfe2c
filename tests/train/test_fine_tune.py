"""`fine_tune()` with no arguments: it stops by itself, on its best weights, and resumes exactly."""

import itertools
import math
import os
import signal
import tempfile
import time
from pathlib import Path

import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.tracker import ReduceLROnPlateau, SaveModelCallback
from helpers import LINES, Fail, learner, loaders, same, weights
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

from fastlm import GRPO, CausalLMDataLoaders, CheckpointCallback, Graded, causal_lm_learner
from fastlm.data.layouts import row_length
from fastlm.train.recipe import Workload, recipe_for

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
def test_it_ends_on_its_best_weights(dls, options, capsys):
    pretrained = learner(dls, settings=TINY)
    pretrained.fit(2, 3e-2)  # the `base` fixture is still so near random that adapters barely lower its loss
    learn = tuner(dls, pretrained.save_pretrained("base"), **options)
    before = learn.validate()[0]
    learn.fine_tune()
    losses = valid_losses(learn)
    assert learn.validate()[0] == pytest.approx(min(losses))
    assert min(losses) < before
    said = capsys.readouterr().err
    assert f"from validation loss {before:.4f} to loss {min(losses):.4f}" in said
    assert learn.lm.card_facts.validation["loss"] == pytest.approx(min(losses))


def test_a_run_that_stalls_ends_early_with_a_decay(dls, capsys):
    learn = learner(dls, settings=TINY, lr=3e-2)
    learn.fine_tune()
    said = capsys.readouterr().err
    assert "It stopped early, as validation had stopped improving. More time is unlikely to help." in said
    assert len(learn.recorder.lrs) < 1000
    assert learn.recorder.lrs[-1] < 0.05 * max(learn.recorder.lrs)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.integers(200, 10**7), st.integers(10, 2000), st.sampled_from(["text", "chats"]), st.sampled_from([4, 8, 64]))
def test_near_inputs_get_near_recipes(n_rows, row_tokens, kind, rows):
    first, second = (recipe_for(Workload(n, n // 9, row_tokens, rows, kind)) for n in (n_rows, n_rows + n_rows // 200))
    assert second.max_steps * second.rows == pytest.approx(first.max_steps * first.rows, rel=0.12)
    assert second.blend == pytest.approx(first.blend, abs=0.011)
    n_validations = 1 + math.ceil(first.max_steps / first.valid_every)
    assert n_validations * first.n_valid / 3 <= first.max_steps * first.rows / 4  # a fifth, at a third of the cost


def test_a_run_that_is_still_improving_says_so(dls, base, capsys):
    learn = tuner(dls, base, lr=4e-4)
    learn.fine_tune(valid_every=1000)
    assert "It stopped at the end of its schedule. Validation had not levelled off" in capsys.readouterr().err
    assert not learn.lm.training.ran_out_of_time


def test_the_plot_shows_the_whole_run(dls, base):
    learn = tuner(dls, base)
    before = learn.validate()[0]
    learn.fine_tune()
    learn.validate()
    train, valid = learn.recorder.plot_loss(ax=Figure().subplots()).lines
    assert len(train.get_xdata()) == len(learn.recorder.losses)
    assert valid.get_xydata()[0].tolist() == [0, pytest.approx(before)]


@pytest.mark.parametrize("epochs", [None, 2])
def test_it_never_ends_worse_than_it_began(dls, base, epochs, capsys):
    learn = tuner(dls, base, lr=30.0)
    before = weights(learn)
    learn.fine_tune(epochs)
    assert same(weights(learn), before)
    assert "No weights validated better" in capsys.readouterr().err


def test_with_nothing_to_validate_it_chooses_the_length_alone(tok, base, capsys):
    dls = CausalLMDataLoaders.from_texts(LINES, tok, valid_pct=0, bs=2, seq_len=16)
    learn = tuner(dls, base)
    learn.fine_tune()
    assert len(learn.recorder.losses) == 2 * len(dls.train)
    assert "Nothing validates" in capsys.readouterr().err


def test_labels_are_learned_with_no_grade_unless_one_is_named(tok, base):
    learn = tuner(CausalLMDataLoaders.from_labels(LABELLED[:54], tok, LABELLED[54:], seq_len=64), base)
    learn.fine_tune()
    assert learn.grade().mean > 0.5
    assert "exact_match" not in learn.recorder.metric_names


@pytest.mark.parametrize(("n_right_at_end", "keeps_the_end"), [(11, True), (2, False)])
def test_only_a_clearly_better_grade_overrules_the_end(tok, base, n_right_at_end, keeps_the_end):
    def grader(answer, reference):
        fit = learn.current_fit
        n_right = 0 if fit is None else n_right_at_end if fit.done == fit.total else 12
        return next(calls) % 16 < n_right

    calls, dls = itertools.count(), CausalLMDataLoaders.from_labels(LABELLED[:54], tok, LABELLED[54:], seq_len=64)
    learn = tuner(dls, base, lr=3e-3, metrics=Graded(grader))
    learn.fine_tune()
    assert learn.recorder.rows[-1]["grader"] == n_right_at_end / 16
    assert (learn.validate()[0] == pytest.approx(valid_losses(learn)[-1])) == keeps_the_end


@pytest.mark.parametrize(("rise", "keeps_the_end"), [(2, True), (9, False)])
def test_on_conversations_only_a_loss_above_the_start_overrules_the_end(tok, base, capsys, rise, keeps_the_end):
    def raise_the_last_loss(cb):
        if not cb.training and cb.current_fit and cb.current_fit.done == cb.current_fit.total:
            cb.learn.loss = cb.loss + rise

    learn = tuner(CausalLMDataLoaders.from_labels(LABELLED[:54], tok, LABELLED[54:], seq_len=64), base)
    learn.fine_tune(cbs=Callback(after_loss=raise_the_last_loss))
    said = capsys.readouterr().err
    assert ("and kept the last weights" in said) == keeps_the_end
    assert ("but the token accuracy was not clearly higher" in said) == keeps_the_end
    assert "past its best" not in " ".join(learn.review().findings)


def test_last_weights_with_a_loss_above_the_start_move_back_towards_it(tok, capsys):
    rows = [{"question": f"{i}", "answer": line} for i, line in enumerate(LINES)]
    first = learner(CausalLMDataLoaders.from_chats(rows[40:], tok, valid_pct=0), settings={"n_layer": 1, "n_embd": 32})
    first.fit_steps(120, 1e-2)
    learn, last = tuner(CausalLMDataLoaders.from_chats(rows[:10], tok, rows[40:44]), first.save_pretrained("base")), {}
    start = weights(learn)

    def note_the_end(cb):
        if cb.current_fit:
            ends.append(weights(learn))

    ends = []
    learn.fine_tune(cbs=Callback(after_train=lambda _: last.update(weights(learn)), after_validate=note_the_end))
    assert "ended above its lowest, so 50% of the change is tried" in capsys.readouterr().err
    torch.testing.assert_close(ends[-1], {name: start[name].lerp(last[name], 0.5) for name in start})
    assert learn.validate()[0] <= learn.recorder.start_loss


@pytest.mark.parametrize(("overfits", "share"), [(True, 0.75), (False, 1)])
def test_only_a_loss_that_clearly_rose_again_moves_the_last_weights_back(tok, base, capsys, overfits, share):
    rows = [{"text": line, "label": i % 2} for i, line in enumerate(LINES[:16])]
    valid = [row | {"label": 1 - row["label"]} for row in rows] if overfits else rows
    learn = tuner(CausalLMDataLoaders.from_labels(rows * 8, tok, valid, seq_len=64, seed=0), base, lr=1e-2)
    start, last, validated = weights(learn), {}, {}
    notes = Callback(
        after_train=lambda _: last.update(weights(learn)), after_validate=lambda _: validated.update(weights(learn))
    )
    learn.fine_tune(cbs=notes)
    assert max(valid_losses(learn)) < learn.recorder.start_loss
    assert ("of the change is tried" in capsys.readouterr().err) == (share < 1)
    torch.testing.assert_close(validated, {name: start[name].lerp(last[name], share) for name in start})


def test_a_better_grade_outranks_a_lower_loss(tok, base):
    def likes_the_first_validation(answer, reference):
        return float(learn.current_fit is not None and learn.epoch == 0)

    dls = CausalLMDataLoaders.from_labels(LABELLED[:54], tok, LABELLED[54:], seq_len=64)
    learn = tuner(dls, base, lr=3e-3, metrics=Graded(likes_the_first_validation))
    learn.fine_tune()
    first, *later = valid_losses(learn)
    assert min(later) < first
    assert learn.validate()[0] == pytest.approx(first)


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


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"freeze_epochs": 5, "lr_mult": 100}, "takes no freeze_epochs or lr_mult"),
        ({"moms": (0.9, 0.8, 0.9)}, "takes no moms"),
        ({"cbs": ReduceLROnPlateau()}, "ReduceLROnPlateau would do nothing"),
        ({"epochs": 1e-3}, "A learning rate goes in base_lr"),
        ({"minutes": math.inf}, "finite time"),
    ],
)
def test_an_argument_that_would_do_nothing_is_refused_at_once(dls, arguments, message):
    learn = learner(dls, cbs=Callback(before_batch=lambda _: pytest.fail("it began")))
    with pytest.raises(ValueError, match=message):
        learn.fine_tune(**arguments)


def test_beside_save_model_callback_the_model_has_the_weights_that_are_reported(dls, base):
    learn = tuner(dls, base, lr=1e-3)
    learn.fine_tune(cbs=SaveModelCallback(min_delta=9))  # which keeps the first
    assert learn.validate()[0] == pytest.approx(min(valid_losses(learn)))


def test_copies_that_do_not_fit_lie_in_the_cache_folder(dls, base, monkeypatch):
    def note(*args, dir, make=tempfile.TemporaryFile):
        folders.append(dir)
        return make(*args, dir=dir)

    roomy, tight, folders = tuner(dls, base), tuner(loaders(dls.tokenizer), base), []
    roomy.dls = loaders(dls.tokenizer)
    torch.manual_seed(0)
    roomy.fine_tune()
    monkeypatch.setattr("fastlm.train.weights_copy.free_memory", lambda _: 0)
    monkeypatch.setattr(tempfile, "TemporaryFile", note)
    torch.manual_seed(0)
    tight.fine_tune()
    assert folders == [Path(os.environ["FASTLM_CACHE"]).absolute()] * 2  # the start, and the best
    assert same(weights(tight), weights(roomy))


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
    dls = long_loaders(tok)
    learn = tuner(dls, base, cbs=ticking())
    learn.fine_tune(minutes=2)
    assert 108 <= time.perf_counter() <= 126
    assert learn.recorder.lrs[-1] < 0.1 * max(learn.recorder.lrs)


def long_loaders(tok, valid=LINES[60:]):
    return CausalLMDataLoaders.from_texts([" ".join(LINES[:60] * 9)], tok, valid, bs=2, seq_len=16)


def test_a_timed_run_closes_with_the_figure_that_validate_gives(tok, base, ticking, capsys):
    learn = tuner(long_loaders(tok), base, cbs=ticking())
    learn.fine_tune(minutes=2)
    loss, said = learn.lm.card_facts.validation["loss"], capsys.readouterr().err
    assert learn.validate()[0] == pytest.approx(loss)
    assert f"to loss {loss:.4f}" in said
    assert "It stopped as the time was up. Validation had not levelled off, so more time may help." in said
    assert learn.lm.training.ran_out_of_time


def test_a_figure_from_a_sample_says_so_and_stays_off_the_card(tok, base, ticking, capsys):
    dls = long_loaders(tok, [" ".join(LINES[60:] * 20)])
    learn = tuner(dls, base, cbs=ticking())
    learn.fine_tune(minutes=5)
    assert f"of the {len(dls.valid_ds)} windows" in capsys.readouterr().err
    assert learn.lm.card_facts.validation == {}
    assert learn.lm.card_facts.data["validation"].startswith(f"{len(dls.valid_ds)} windows")


def test_costly_validations_take_at_most_a_fifth_of_the_run(tok, base, monkeypatch):
    def spend(kind, seconds):
        spent[kind] += seconds

    spent = {"steps": 0.0, "validations": 0.0}
    monkeypatch.setattr(time, "perf_counter", lambda: sum(spent.values()) + 1e-9 * next(reads))
    reads = itertools.count()
    costs = Callback(after_step=lambda _: spend("steps", 1), before_validate=lambda _: spend("validations", 40))
    costs.order = 70
    tuner(long_loaders(tok), base, cbs=costs).fine_tune()
    assert 0 < spent["validations"] <= sum(spent.values()) / 5


def test_a_short_time_gets_smaller_steps():
    recipe = recipe_for(Workload(600, 60, row_tokens=512, rows=8, tokens_in_time=50_000))  # distilgpt2 in four minutes
    assert recipe.rows == 1


def test_the_bar_of_a_timed_run_counts_seconds(tok, base, ticking):
    def note(cb):
        if cb.training:
            totals.add(cb.progress._bar.total)

    totals = set()
    tuner(long_loaders(tok), base, cbs=ticking()).fine_tune(minutes=1, cbs=Callback(after_step=note))
    assert totals == {60}


def test_a_run_that_reaches_its_end_still_stays_near_its_start(tok, base, ticking):
    dls = long_loaders(tok)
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
