"""DPO against the paper's formula, and a reference that is never lost in silence."""

import copy
import math

import pytest
import torch
from helpers import LINES, Fail, Gradients, learner, same, weights

from fastlm import CausalLMDataLoaders, CheckpointCallback, causal_lm_learner

PAIRS = [{"prompt": line[:12], "chosen": f"the cat {line[-6:]}", "rejected": "a dog"} for line in LINES]


def pairs(tok, records=PAIRS[:8], **options):
    return CausalLMDataLoaders.from_preferences(records, tok, PAIRS[60:], **{"seed": 0} | options)


def formula(model, reference, dl, beta=0.1):
    x, y = dl.dataset.batch(torch.arange(len(dl.dataset)).numpy())

    def logprobs(model):
        logits = model(input_ids=x.flatten(0, 1)).logits
        return -torch.nn.functional.cross_entropy(logits.mT, y.flatten(0, 1), reduction="none").sum(1).view(-1, 2)

    gains = logprobs(model) - logprobs(reference).detach()
    margins = beta * (gains[:, 0] - gains[:, 1])
    return -torch.nn.functional.logsigmoid(margins).mean(), (margins > 0).float().mean(), margins.mean()


@pytest.mark.parametrize(
    "name, options", [("gpt2", {}), ("llama", {"lora": 2}), ("gemma2", {}), ("gru", {}), ("neox", {"accum_steps": 3})]
)
def test_loss_figures_and_gradients_equal_the_formula(tok, name, options):
    dls = pairs(tok, bs=3 if "accum_steps" in options else 8)
    learn, seen = learner(dls, name, {"resid_pdrop": 0.3} if name == "gpt2" else {}, beta=0.3, **options), Gradients()
    reference = copy.deepcopy(learn.lm.model)
    assert list(learn.validate()) == pytest.approx([math.log(2), 0, 0], abs=1e-5)
    learn.lr_find(num_it=6, show_plot=False, suggest_funcs=None)
    learn.fit(3, 3e-3)
    model = copy.deepcopy(learn.lm.model)
    assert list(learn.validate()) == pytest.approx(
        [t.item() for t in formula(model, reference, dls.valid, 0.3)], abs=1e-4
    )
    formula(model, reference, dls.train, 0.3)[0].backward()
    learn.fit(1, cbs=seen)
    torch.testing.assert_close(
        seen.kept[0], {name: p.grad for name, p in model.named_parameters() if p.grad is not None}, atol=1e-4, rtol=1e-3
    )


@pytest.mark.skipif(torch.__version__ < "2.9", reason="beside torch 2.8, TRL looks for a GPU driver")
def test_the_loss_equals_trls(tok):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    learn = learner(pairs(tok), "llama")
    reference = copy.deepcopy(learn.lm.model)
    learn.fit(3, 3e-3)
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = Dataset.from_list(
        [{key: [{"role": roles[key], "content": text}] for key, text in pair.items()} for pair in PAIRS[60:]]
    )
    tok.chat_template = tok.chat_template.replace("eos_token + '\\n'", "eos_token")  # TRL would score that line break
    arguments = DPOConfig("out", use_cpu=True, bf16=False, report_to=[], per_device_eval_batch_size=10)
    trainer = DPOTrainer(
        copy.deepcopy(learn.lm.model), reference, arguments, train_dataset=rows, eval_dataset=rows, processing_class=tok
    )
    theirs = trainer.evaluate()
    assert learn.validate()[0] == pytest.approx(theirs["eval_loss"], abs=1e-4)


def test_half_precision_gives_nearly_the_same_gradients(tok):
    runs = []
    for switch in (lambda learn: learn, lambda learn: learn.to_fp16(force=True, init_scale=256.0)):
        seen = Gradients()
        switch(learner(pairs(tok))).fit(1, cbs=seen)
        runs.append(torch.cat([grad.flatten() for grad in seen.kept[0].values()]))
    assert 0 < (runs[0] - runs[1]).norm() < 0.03 * runs[0].norm()


def test_the_reference_survives_a_resume(tok):
    def fit(*cbs):
        learn = learner(pairs(tok, PAIRS[:20]))
        learn.fit_steps(6, 1e-3, cbs=list(cbs))
        return weights(learn)

    with pytest.raises(RuntimeError, match="crash"):
        fit(CheckpointCallback("run", 2), Fail(3))
    assert same(fit(CheckpointCallback("run", 2), Fail(4)), fit())


def test_new_pairs_find_the_reference_or_say_that_it_is_lost(tok, dls):
    unsaved = learner(pairs(tok))
    reference, base = copy.deepcopy(unsaved.lm.model), unsaved.save_pretrained("base")
    later = pairs(tok, PAIRS[30:38])
    for learn in (causal_lm_learner(pairs(tok), base), causal_lm_learner(pairs(tok), base, lora=2)):
        learn.fit(2, 3e-3)
        expected = formula(learn.lm.model, reference.eval(), later.train)[0].item()
        assert learn.validate(dl=later.train)[0] == pytest.approx(expected, abs=1e-5)
    unsaved.fit(1, 3e-3)
    with pytest.raises(ValueError, match="reference model is lost"):
        unsaved.validate(dl=later.train)


def test_shapes_skips_and_the_view(tok, capsys):
    question = [{"role": "user", "content": "a"}]
    implicit = {key: [*question, {"role": "assistant", "content": key}] for key in ("chosen", "rejected")}
    records = [implicit, {"prompt": "a", "chosen": "same", "rejected": "same"}, PAIRS[0] | {"rejected": "dog " * 99}]
    dls = pairs(tok, records, seq_len=60)
    assert dls.report().train.skipped == {"pairs with equal answers": 1, "pairs that do not fit seq_len": 1}
    assert dls.report().valid.chosen_longer == 1
    dls.show_batch()
    assert "⟦chosen<|endoftext|>⟧  ⟦rejected<|endoftext|>⟧" in capsys.readouterr().out
