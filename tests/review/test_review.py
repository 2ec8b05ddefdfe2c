"""The measures measure, and looking changes nothing."""

import copy
import json
import random

import pytest
import torch
from helpers import LINES, TEXT, learner, loaders, same, weights

from fastlm import CausalLMDataLoaders, causal_lm_learner, compare_lms, load_lm, train_tokenizer


@pytest.fixture
def base(tok):
    learn = learner(loaders(tok), settings={"n_layer": 1, "n_embd": 32, "n_positions": 128})
    learn.fit(3)
    return learn.save_pretrained("base")


@pytest.mark.parametrize("options", [{}, {"lora": 2}])
def test_before_and_after_are_validates_and_nothing_changes(tok, base, options):
    learn = causal_lm_learner(loaders(tok), base, **options)
    untrained, before = learn.review(), learn.validate()[0]
    assert (untrained.forgetting, untrained.memorised, untrained.interval) == (0, 0, (0, 0))
    learn.fit(2, 3e-3)
    learn.freeze()
    state = (
        weights(learn),
        torch.get_rng_state(),
        random.getstate(),
        [p.requires_grad for p in learn.model.parameters()],
    )
    review = learn.review(prompts=["<script>\x1b[2J"])
    assert same(weights(learn), state[0]) and torch.equal(torch.get_rng_state(), state[1])
    assert (random.getstate(), [p.requires_grad for p in learn.model.parameters()]) == state[2:]
    assert [review.before.loss, review.after.loss] == pytest.approx([before, learn.validate()[0]], abs=1e-5)
    assert review.interval[0] <= review.after.loss - review.before.loss <= review.interval[1]
    assert "<script>" not in review.save("review.html").read_text() and "\x1b" not in repr(review)
    assert repr(review).endswith("The whole review is in review.html")
    assert json.loads(json.dumps(review.to_dict()))["curves"]["valid"][-1][1] == pytest.approx(review.after.loss)
    assert "forgetting" in (learn.save_pretrained("out") / "README.md").read_text(encoding="utf-8")


def test_overfitting_shows_and_a_higher_rate_forgets_more(tok, base):
    reviews = []
    for rate, steps in [(1e-4, 20), (3e-3, 20), (1e-2, 200)]:
        learn = causal_lm_learner(CausalLMDataLoaders.from_texts([TEXT[:170]], tok, LINES[20:], seq_len=100), base)
        learn.fit_steps(steps, rate, valid_every=10)
        reviews.append(learn.review())
    gentle, harder, overfitted = reviews
    assert gentle.forgetting < harder.forgetting < overfitted.forgetting
    assert gentle.memorised == 0 and overfitted.memorised > 0.5
    assert overfitted.recited[1] in TEXT[:170]
    assert "worse" in overfitted.verdict
    assert any("has risen" in sentence for sentence in overfitted.findings)


def test_a_new_model_a_new_tokenizer_and_a_lost_base(tok, base):
    assert learner(loaders(tok)).review(LINES[:9], max_tokens=40).before is None
    moved = causal_lm_learner(loaders(train_tokenizer([TEXT[::-1]], 270), seq_len=128), base).review()
    assert moved.measure == "bits_per_byte" and "perplexity" not in repr(moved)
    assert moved.before.bits_per_byte == pytest.approx(load_lm(base).evaluate(LINES[60:]).bits_per_byte, rel=0.1)
    learn = causal_lm_learner(loaders(tok), base)
    original = copy.deepcopy(learn.lm)
    learn.fit(1, 1e-2)
    learn.save_pretrained(base)
    with pytest.raises(ValueError, match="Pass base"):
        learn.review()
    assert learn.review(base=original).forgetting != 0


def test_conversations_and_preferences(tok, base):
    records = [
        {"prompt": line[:9], "completion": "the cat", "chosen": "the cat", "rejected": "a dog"} for line in LINES
    ]
    learn = causal_lm_learner(CausalLMDataLoaders.from_chats(records[:60], tok, records[60:]), base)
    learn.fit_steps(40, 1e-2)
    review = learn.review()
    assert (review.stopped, review.memorised, review.guessed) == (1, 0, 1)
    assert not any("recites" in sentence for sentence in review.findings)  # it answers unseen questions as well
    assert {(sample.after, sample.reference) for sample in review.samples} == {("the cat", "the cat")}
    assert {sample.prompt for sample in review.samples} <= {line[:9] for line in LINES[60:]}
    learn = causal_lm_learner(CausalLMDataLoaders.from_preferences(records[:60], tok, records[60:]), base)
    learn.fit(1, 1e-3)
    assert learn.review().preference_accuracy == learn.validate()[1] == 1


def test_scoring_after_a_prompt_choosing_and_comparing(base, dls):
    lm = load_lm(base)
    whole, after = torch.tensor([lm.tokenizer.encode("the cat sat on")]), lm.score(" sat on", prompt="the cat")
    plain = lm.model(whole).logits[0, :-1].log_softmax(-1).gather(1, whole[0, 1:, None])[:, 0].tolist()
    assert after.text == " sat on"
    assert after.logprobs == pytest.approx(plain[-len(after.tokens) :], abs=1e-5)
    assert lm.score("sat on", prompt="the cat ").total == after.total
    assert lm.choose("the cat", [" zqx", " sat"]) == " sat"
    table = compare_lms({"trained": base, "new": learner(dls).lm}, iter(LINES))
    assert table.loc["trained", "loss"] == pytest.approx(lm.evaluate(LINES).loss)
    assert table.loc["trained", "bits_per_byte"] < table.loc["new", "bits_per_byte"]
