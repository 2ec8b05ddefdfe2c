"""Objectives against their plain formulas: a user's own, a teacher, replay and GRPO."""

import copy
import inspect
import math
import typing
from dataclasses import dataclass

import pytest
import torch
from fastai.learner import load_learner
from fastai.text.all import Callback
from helpers import LINES, TEXT, Fail, Gradients, SimPO, config, learner, loaders, plain_loss, same, weights
from torch.nn.functional import cross_entropy, logsigmoid

import fastlm
from fastlm import (
    GRPO,
    CausalLM,
    CausalLMDataLoaders,
    CheckpointCallback,
    Distill,
    Objective,
    causal_lm_learner,
    load_lm,
    train_tokenizer,
)
from fastlm.models.notes import notes_of
from fastlm.runtime.messages import FastlmWarning
from tests.objectives.test_preferences import PAIRS, formula, pairs


@pytest.fixture
def base(tok):
    learn = learner(loaders(tok), settings={"n_layer": 1, "n_embd": 32, "n_positions": 128})
    learn.fit(2)
    return learn.save_pretrained("base")


def logprobs(model, x, y, temperature=1.0):
    return -cross_entropy(
        model(input_ids=x.flatten(0, -2)).logits.mT / temperature, y.flatten(0, -2), reduction="none"
    ).view(y.shape)


def kl(p, q, x, y, temperature=1.0):
    log_p, log_q = ((model(input_ids=x).logits[y != -100] / temperature).log_softmax(-1) for model in (p, q))
    return (log_p.exp() * (log_p - log_q)).sum(-1).mean()


def whole(dl):
    return dl.dataset.batch(torch.arange(len(dl.dataset)).numpy())


def assert_same_gradients(seen, model, loss):
    loss.backward()
    plain = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    assert any(grad.any() for grad in plain.values())
    torch.testing.assert_close(seen, plain, atol=2e-5, rtol=1e-3)


def assert_resumes(fit):
    with pytest.raises(RuntimeError, match="crash"):
        fit(CheckpointCallback("run", 2), Fail(3))
    assert same(fit(CheckpointCallback("run", 2), Fail(4)), fit())


@pytest.mark.parametrize("name, options", [("llama", {"lora": 2}), ("gemma2", {}), ("gru", {})])
def test_simpo_has_the_plain_gradients(tok, name, options):
    learn, seen = learner(pairs(tok, bs=3), name, objective=SimPO(), accum_steps=3, **options), Gradients()
    model, (x, y) = copy.deepcopy(learn.lm.model), whole(learn.dls.train)
    learn.fit(1, cbs=seen)
    mean = logprobs(model, x, y).sum(-1) / (y != -100).sum(-1)
    assert_same_gradients(seen.kept[0], model, -logsigmoid(2 * (mean[:, 0] - mean[:, 1]) - 0.5).mean())
    assert learn.validate().names == ["loss", "accuracy"]


def test_simpo_resumes_only_as_itself(tok, base):
    def fit(*cbs, objective=None):
        torch.manual_seed(0)
        learn = causal_lm_learner(
            pairs(tok, PAIRS[:20], bs=2), base, objective=objective or SimPO(), lora=2, accum_steps=2
        )
        learn.fit_steps(6, cbs=list(cbs))
        assert "SimPO(beta=2.0, gamma=0.5)" in (learn.save_pretrained("out") / "README.md").read_text()
        return weights(learn)

    assert_resumes(fit)
    with pytest.raises(ValueError, match="objective.*gamma=0.5.*gamma=1"):
        fit(CheckpointCallback("run"), objective=SimPO(gamma=1))


def test_an_objective_of_tokens_and_one_that_reads_the_reference(tok, dls):
    class Focal(Objective):
        def losses(self, batch):
            return {"loss": -((1 - batch.logprobs.exp()) ** 2) * batch.logprobs}

    class IPO(Objective):
        def losses(self, batch):
            gains = batch.logprobs.sum(-1) - batch.reference
            return {"loss": (gains[:, 0] - gains[:, 1] - 5) ** 2}

    learn, seen = learner(dls, objective=Focal(), accum_steps=99), Gradients()
    model, (x, y) = copy.deepcopy(learn.lm.model), whole(dls.train)
    learn.fit(1, cbs=seen)
    scored = logprobs(model, x, y)[y != -100]
    assert_same_gradients(seen.kept[0], model, (-((1 - scored.exp()) ** 2) * scored).mean())
    learn = learner(pairs(tok, bs=2), objective=IPO())
    start, (x, y) = copy.deepcopy(learn.lm.model), whole(learn.dls.valid)
    learn.fit(1, 1e-2)
    gains = (logprobs(learn.lm.model, x, y) - logprobs(start, x, y)).sum(-1)
    assert learn.validate()[0] == pytest.approx(((gains[:, 0] - gains[:, 1] - 5) ** 2).mean().item(), rel=1e-4)


@pytest.mark.parametrize("losses, message", [({"loss": torch.zeros(())}, "for each position"), ({}, "'loss'")])
def test_an_objective_that_returns_something_else_is_told_so(dls, losses, message):
    with pytest.raises(ValueError, match=message):
        learner(dls, objective=type("Odd", (Objective,), {"losses": lambda *_: losses})()).fit(1)


@pytest.mark.parametrize("options", [{"lora": 2}, {}])
def test_a_second_stage_starts_from_the_first(tok, base, options):
    first = causal_lm_learner(loaders(tok), base, **options)
    first.fit(1, 1e-2)
    start, later = copy.deepcopy(first.lm.model).eval(), pairs(tok, PAIRS[30:38])
    second = causal_lm_learner(pairs(tok), first.lm)
    second.fit(2, 3e-3)
    assert second.validate(dl=later.train)[0] == pytest.approx(
        formula(second.lm.model, start, later.train)[0].item(), abs=1e-5
    )
    assert second.review().before.loss == pytest.approx(CausalLM(start, tok).evaluate(second.dls.valid).loss, abs=1e-5)


def test_a_change_to_the_embeddings_alone_is_noticed(tok, base):
    learn = causal_lm_learner(loaders(tok), base)
    learn.freeze()
    learn.fit(1, 1e-2)
    learn.save_pretrained(base)
    with pytest.raises(ValueError, match="cannot be found"):
        learn.review()


@pytest.mark.parametrize(
    "change", [{"model": "other"}, {"loss_func": lambda logits, y: cross_entropy(logits.mT, y)}, {"replay": True}]
)
def test_any_change_to_a_run_is_refused(tok, base, change):
    other = causal_lm_learner(loaders(tok), base)
    other.fit_steps(2, 1e-2)
    other.save_pretrained("other")
    causal_lm_learner(loaders(tok), base).fit_steps(2, cbs=CheckpointCallback("run"))
    with pytest.raises(ValueError, match="Cannot resume"):
        causal_lm_learner(loaders(tok), **{"model": base} | change).fit_steps(2, cbs=CheckpointCallback("run"))


@pytest.mark.filterwarnings("ignore:load_learner")
def test_naming_the_learners_own_rate_changes_nothing(tok, base):
    causal_lm_learner(loaders(tok), base).export()
    ends = []
    for learn in (
        causal_lm_learner(loaders(tok), base),
        causal_lm_learner(loaders(tok), base),
        load_learner("export.pkl"),
    ):
        learn.dls = loaders(tok)
        learn.fit_steps(4, learn.lr if ends else None)
        ends.append(weights(learn))
    assert same(ends[0], ends[1])
    assert same(ends[0], ends[2])


@pytest.mark.parametrize("name", fastlm.__all__)
def test_type_hints_resolve(name):
    thing = getattr(fastlm, name)
    members = (
        [member for _, member in inspect.getmembers(thing, inspect.isroutine)] if isinstance(thing, type) else [thing]
    )
    for function in (each for each in members if (getattr(each, "__module__", "") or "").startswith("fastlm")):
        assert typing.get_type_hints(function).keys() == function.__annotations__.keys()


@pytest.mark.parametrize("fits", [2, 0])
def test_a_step_that_runs_out_of_memory_is_done_again(tok, fits, capsys):
    def tight(cb):
        if len(cb.xb[0]) > max(fits, not cb.training or notes_of(cb.lm.model).recomputes):
            raise torch.OutOfMemoryError("full")

    roomy, cramped = (learner(loaders(tok, bs=8)) for _ in range(2))
    seen = Gradients(), Gradients()
    roomy.fit_steps(2, cbs=seen[0])
    cramped.fit_steps(2, cbs=[seen[1], Callback(after_pred=tight)])
    torch.testing.assert_close(seen[0].kept[0], seen[1].kept[0])
    assert list(cramped.final_record) == pytest.approx(list(roomy.final_record), abs=1e-3)
    assert capsys.readouterr().err.count("Memory ran out") == 1


def test_short_rows_run_as_one_pass_and_a_long_one_slows_only_its_own_step(tok):
    def tight(cb):
        n_rows, width = cb.xb[0].shape
        recomputes = notes_of(cb.lm.model).recomputes
        if n_rows * width > 200 and not recomputes:
            raise torch.OutOfMemoryError("full")
        passes.setdefault(cb.train_iter, []).append((n_rows, recomputes))

    rows = [{"prompt": "a", "completion": " cat"}] * 11 + [{"prompt": " ".join(LINES)[:900], "completion": " dog"}]
    dls = CausalLMDataLoaders.from_chats(rows, tok, valid_pct=0, chat_template=False, bs=2, seq_len=1024, seed=0)
    roomy, cramped = (learner(dls, settings={"n_positions": 1024}, accum_steps=2) for _ in range(2))
    passes, seen = {}, (Gradients(), Gradients())
    roomy.fit(2, cbs=seen[0])
    dls.train.passes = 0
    cramped.fit(2, cbs=[seen[1], Callback(after_pred=tight)])
    assert sorted(passes.values()) == [[(1, True)] * 4] * 2 + [[(4, False)]] * 4
    torch.testing.assert_close(seen[0].kept[:3], seen[1].kept[:3], atol=1e-4, rtol=1e-3)
    assert not notes_of(cramped.lm.model).recomputes


def test_distilling_has_the_plain_gradients(gpt2_tok):
    dls = loaders(gpt2_tok, bs=12)  # more tokens than one chunk of so large a vocabulary holds
    teacher = CausalLM(config(initializer_range=0.3), gpt2_tok)
    learn, seen = learner(dls, objective=Distill(teacher, 2.0), accum_steps=9), Gradients()
    model = copy.deepcopy(learn.lm.model)
    learn.fit(1, cbs=seen)
    assert_same_gradients(
        seen.kept[0], model, kl(copy.deepcopy(teacher.model).requires_grad_(False), model, *whole(dls.train), 2.0)
    )
    assert all(p.grad is None for p in teacher.model.parameters())


def test_what_cannot_be_taught_or_replayed(tok, dls, base):
    other = train_tokenizer([TEXT[::-1]], 270)
    with pytest.raises(ValueError, match="another tokenizer.*`answer`"):
        learner(dls, objective=Distill(CausalLM(config(), other))).fit(1)
    with pytest.raises(ValueError, match="nothing to replay"):
        learner(dls, replay=True)
    with pytest.raises(ValueError, match="nothing to replay"):
        causal_lm_learner(loaders(other), base, replay=True)


@pytest.mark.parametrize("options", [{}, {"lora": 2}])
def test_replay_adds_the_divergence_from_the_start(tok, base, options):
    dls, seen = loaders(tok), Gradients()
    learn = causal_lm_learner(dls, base, replay=[LINES[0]], accum_steps=99, **options)
    learn.fit(2, 1e-2)
    model = copy.deepcopy(learn.lm.model)
    learn.fit(1, cbs=seen)
    own = plain_loss(model, dls.train)[0]
    replayed = whole(CausalLMDataLoaders.from_texts([LINES[0]], tok, valid_pct=0).train)
    assert_same_gradients(seen.kept[0], model, own + kl(load_lm(base).model, model, *replayed))
    assert float(learn.recorder.losses[0]) == pytest.approx(own.item(), abs=1e-5)


@pytest.mark.parametrize("options", [{}, {"lora": 2}])
def test_replay_resumes(tok, base, options):
    def fit(*cbs):
        torch.manual_seed(0)
        learn = causal_lm_learner(pairs(tok, PAIRS[:20]), base, replay=True, **options)
        learn.fit_steps(6, 1e-3, cbs=list(cbs))
        return weights(learn)

    assert_resumes(fit)


def prompts(tok, **options):
    return CausalLMDataLoaders.from_prompts(
        [line[:9] for line in LINES[:12]], tok, ["the"], **{"bs": 2, "seed": 0} | options
    )


def count_a(answer, reference, prompt):
    return 0 if prompt[-1]["content"] == LINES[0][:9] else answer.count("a")


@dataclass
class Noted:
    "A reward that keeps what it gave."

    def __call__(self, answer, reference, prompt):
        self.rewards = [*getattr(self, "rewards", []), count_a(answer, reference, prompt)]
        return self.rewards[-1]


@pytest.mark.parametrize("temperature, beta, options", [(1.0, 0, {}), (0.7, 0, {"lora": 2}), (1.3, 0.5, {})])
def test_grpo_has_the_plain_gradients_on_the_rows_that_it_sampled(tok, base, temperature, beta, options):
    reward, seen, sampled = Noted(), Gradients(), []
    learn = causal_lm_learner(
        prompts(tok), base, objective=GRPO(reward, 4, temperature, 6, beta), accum_steps=6, **options
    )
    learn.lm.model.generation_config.top_k = 1  # which sampling has to ignore
    learn.fit(1, 1e-2)
    model, reward.rewards = copy.deepcopy(learn.lm.model), []
    learn.fit(1, cbs=[seen, Callback(before_batch=lambda cb: sampled.append((cb.xb[0], cb.yb[0])))])
    (x, y), rewards = sampled[0], torch.tensor(reward.rewards[:48]).float().view(12, 4)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    loss = -(advantages.view(-1, 1) * logprobs(model, x, y, temperature)).sum() / (y != -100).sum()
    assert_same_gradients(seen.kept[0], model, loss + beta * kl(model, load_lm(base).model, x, y, temperature))
    cut = [row[row != -100].tolist() for row in y if (row != -100).sum() == 6]
    assert any(row[-1] != tok.eos_token_id for row in cut)
    table = dict(zip(learn.recorder.metric_names[1:], learn.final_record))
    assert table["sampled_reward"] == pytest.approx(rewards.mean().item())
    assert table["tied"] == pytest.approx((rewards.std(1) == 0).float().mean().item())


def test_a_reward_of_none_leaves_its_answer_out_of_the_group(tok, base, capsys):
    given, sampled, seen = [], [], Gradients()

    def abstains(answer, reference):
        given.append(None if len(given) % 4 == 0 else float(len(answer)))
        return given[-1]

    learn = causal_lm_learner(prompts(tok), base, objective=GRPO(abstains, 4, max_new_tokens=6), accum_steps=6)
    model = copy.deepcopy(learn.lm.model).eval()
    learn.fit(1, cbs=[seen, Callback(before_batch=lambda cb: sampled.append((cb.xb[0], cb.yb[0])))])
    x, y = (tensor[torch.arange(48) % 4 > 0] for tensor in sampled[0])
    rewards = torch.tensor([reward for reward in given[:48] if reward is not None]).view(12, 3)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    loss = -(advantages.view(-1, 1) * logprobs(model, x, y)).sum() / (y != -100).sum()
    assert_same_gradients(seen.kept[0], model, loss)
    assert "abstains gave None for 12 sampled" in capsys.readouterr().err


def test_grpo_resumes_with_lora_and_replay(tok, base):
    def fit(*cbs):
        torch.manual_seed(0)
        learn = causal_lm_learner(prompts(tok), base, objective=GRPO(count_a, 4, max_new_tokens=6), lora=2, replay=True)
        learn.fit_steps(6, 1e-2, cbs=list(cbs))
        return weights(learn)

    assert_resumes(fit)


def test_tied_groups_and_a_reward_that_fails_are_named(tok, base, capsys):
    learn = causal_lm_learner(prompts(tok), base, objective=GRPO(lambda answer, reference: 1, 2, max_new_tokens=3))
    with pytest.warns(FastlmWarning, match="same reward"):
        learn.fit_steps(3)
    learn.show_results()
    assert capsys.readouterr().out.count("\n1.000") == 2
    rewards = iter([*range(8), math.nan])
    learn = causal_lm_learner(prompts(tok), base, objective=GRPO(lambda *_: next(rewards), 2, max_new_tokens=3))
    with pytest.raises(ValueError, match="nan.*the prompt '.*the answer '"):
        learn.fit_steps(5, cbs=CheckpointCallback("run", 1))
    assert load_lm("run").generate("a", 1)
