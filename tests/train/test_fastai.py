"""fastai's habits: each works here, or is refused clearly."""

import copy
import inspect
from pathlib import Path

import pytest
import torch
from fastai.callback.mixup import MixUp
from fastai.text.all import (
    ActivationStats,
    BnFreeze,
    Callback,
    CancelBackwardException,
    CancelBatchException,
    CancelStepException,
    CollectDataCallback,
    DataBlock,
    F1Score,
    FetchPredsCallback,
    Interpretation,
    ModelResetter,
    RandomSplitter,
    SaveModelCallback,
    ShortEpochCallback,
    ShowGraphCallback,
    TerminateOnNaNCallback,
    error_rate,
    get_text_files,
    top_k_accuracy,
)
from helpers import LINES, Gradients, learner, loaders, plain_loss, write

from fastlm import CausalLM, CausalLMBlock, CausalLMDataLoaders, CausalLMLearner, ParentSplitter


@pytest.mark.parametrize("event", ["after_pred", "after_loss"])
def test_a_callback_reads_the_logits(dls, event):
    def compare(cb):
        torch.testing.assert_close(cb.pred, cb.model(*cb.xb))
        seen.append(cb.training)

    seen = []
    learner(dls).fit_steps(2, cbs=Callback(**{event: compare}))
    assert seen[:3] == [True, True, False]


def test_a_callback_changes_the_logits_or_adds_to_the_loss(dls):
    def halve(cb):
        cb.learn.pred = cb.pred / 2

    def penalise(cb):
        cb.learn.loss_grad = cb.loss_grad + cb.pred.square().mean()

    x, y = dls.one_batch()
    for cb, loss in [
        (Callback(after_pred=halve), lambda z: torch.nn.functional.cross_entropy(z.mT / 2, y)),
        (Callback(after_loss=penalise), lambda z: torch.nn.functional.cross_entropy(z.mT, y) + z.square().mean()),
    ]:
        learn, seen = learner(loaders(dls.tokenizer)), Gradients()
        model = copy.deepcopy(learn.lm.model)
        loss(model(x).logits).backward()
        learn.fit_steps(1, cbs=[cb, seen])
        torch.testing.assert_close(seen.kept[0], {name: p.grad for name, p in model.named_parameters()})


@pytest.mark.parametrize(
    "event, cancel",
    [
        ("before_step", CancelBatchException),
        ("before_step", CancelStepException),
        ("before_backward", CancelBackwardException),
        ("after_backward", CancelBatchException),
    ],
)
def test_cancelling_under_fp16_gives_what_it_does_in_fp32(tok, event, cancel):
    def stop(cb):
        if cb.train_iter == 1:
            raise cancel

    runs = []
    for switch in (lambda learn: learn, lambda learn: learn.to_fp16(force=True, init_scale=256.0)):
        seen = Gradients()
        switch(learner(loaders(tok))).fit_steps(3, 1e-6, cbs=[Callback(**{event: stop}), seen])
        runs.append(torch.cat([grad.flatten() for grad in seen.kept[-1].values()]))
    assert (runs[0] - runs[1]).norm() < 0.03 * runs[0].norm()


def test_the_loss_scale_lasts_from_fit_to_fit_and_through_lr_find(dls):
    learn = learner(dls).to_fp16(force=True, init_scale=2.0**22)
    learn.fit_steps(12)
    found = learn.scaler.get_scale()
    learn.lr_find(num_it=20, end_lr=1e3, show_plot=False, suggest_funcs=None)
    assert learn.scaler.get_scale() == found < 2**22


def test_stock_metrics_leave_out_the_padding(tok):
    learn = learner(loaders(tok, by_line=True, bs=10), metrics=[error_rate, top_k_accuracy, F1Score(average="micro")])
    learn.fit(2)
    _, right, _, wrong, top_5, f1 = learn.validate()
    x, y = learn.dls.valid.one_batch()
    among_best = (learn.model(x).topk(5).indices == y[..., None]).any(-1)[y != -100].float().mean()
    assert [1 - wrong, f1, top_5] == pytest.approx([right, right, among_best.item()], abs=1e-6)


def test_train_metrics_count_every_micro_batch(tok):
    learn = learner(loaders(tok), accum_steps=3)
    learn.recorder.train_metrics = True
    learn.fit(1, 0.0)
    figures = dict(zip(learn.recorder.metric_names[1:], learn.final_record))
    loss, right = plain_loss(learn.lm.model, learn.dls.train)
    assert (figures["train_perplexity"], figures["train_accuracy"]) == pytest.approx((loss.exp().item(), right.item()))


def test_interpretation(tok, capsys):
    learn = learner(loaders(tok, by_line=True))
    interpretation, worst = Interpretation.from_learner(learn), learn.top_losses(2)
    assert interpretation.top_losses(2)[0].tolist() == pytest.approx([row.loss for row in worst], abs=1e-5)
    interpretation.plot_top_losses(2)
    assert f"loss {worst[0].loss:.2f}: " in capsys.readouterr().out
    interpretation.show_results([1])
    assert LINES[61] in capsys.readouterr().out


def test_a_blocks_summary(tok, capsys):
    DataBlock(CausalLMBlock(tok), splitter=RandomSplitter()).summary(LINES, show_batch=True)
    block = DataBlock(CausalLMBlock(tok), get_items=get_text_files, splitter=ParentSplitter())
    root = write({"train/a.txt": "a cat", "train/b.txt": "a dog", "valid/c.txt": "an owl"})
    block.summary(root, bs=2, show_batch=True)
    assert "a cat" in capsys.readouterr().out


def test_other_stock_callbacks_work(dls):
    watched = [ActivationStats(), CollectDataCallback(), FetchPredsCallback(dl=[dls.valid.one_batch()])]
    learn = learner(dls, cbs=[BnFreeze(), TerminateOnNaNCallback(), ShowGraphCallback(), *watched])
    learn.fit(1, cbs=ShortEpochCallback(0.5, short_valid=False))
    stats, collected, fetched = watched
    assert 0 < len(stats.stats) < len(dls.train)
    assert collected.data[0][2].shape[-1] == fetched.preds[0].shape[-1] == 300


@pytest.mark.parametrize(
    "attempt",
    [
        lambda learn: learn.fit(1, cbs=MixUp()),
        lambda learn: learn.add_cb(ModelResetter),
        lambda learn: learn.to_non_native_fp16(),
        lambda learn: learn.to_parallel(),
        lambda learn: learn.tta(),
    ],
)
def test_what_does_not_apply_is_refused(dls, attempt):
    with pytest.raises(TypeError, match="does not apply|not supported|no augmentations"):
        attempt(learner(dls))


@pytest.mark.parametrize("method", ["fit", "fit_one_cycle", "fine_tune"])
def test_valid_every_gives_a_row_for_each_validation(dls, capsys, method):
    learn = learner(dls)
    getattr(learn, method)(2, valid_every=4)
    total = 2 * len(dls.train)
    assert learn.recorder.iters == [*range(4, total, 4), total]
    rows = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert rows[-len(learn.recorder.iters) - 1 :] == ["step", *map(str, learn.recorder.iters)]


def test_a_single_validation_shows_in_the_plot(dls):
    learn = learner(dls)
    learn.fit_steps(3)
    line = learn.recorder.plot_loss().lines[-1]
    assert (line.get_marker(), list(line.get_xdata())) == ("o", [3])


def test_training_on_everything(tok):
    learn = learner(CausalLMDataLoaders.from_texts(LINES, tok, valid_pct=0))
    learn.fit(1)
    assert (learn.dls.report().train.documents, len(learn.dls.valid)) == (70, 0)
    assert list(learn.recorder.metric_names) == ["epoch", "train_loss", "time"]
    for attempt in (learn.validate, learn.top_losses, lambda: learn.fit(1, cbs=SaveModelCallback())):
        with pytest.raises(ValueError, match="valid_pct"):
            attempt()
    assert Path(learn.save_pretrained("out"), "model.safetensors").exists()


def test_signatures_and_reprs_say_what_there_is(dls):
    for name in [name for name in vars(CausalLMDataLoaders) if name.startswith("from_")]:
        assert {"bs", "seq_len", "seed"} <= {*inspect.signature(getattr(CausalLMDataLoaders, name)).parameters}
    learn = CausalLMLearner(dls, CausalLM(learner(dls).lm, dls.tokenizer))
    assert inspect.signature(learn.generate) == inspect.signature(learn.lm.generate)
    assert f"{len(dls.train)} batches" in repr(dls)
    assert "GPT2LMHeadModel" in repr(learn)
    assert f"perplexity {learn.validate()[2]:.4f}" in repr(learn.validate())
