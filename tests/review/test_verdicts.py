"""A zoo of tiny models whose truth is known. Each gets its verdict, and no false sentence."""

import random
import re
import textwrap
import time
from functools import partial

import pytest
import torch
from fastai.text.all import Callback, SaveModelCallback
from helpers import TEXT, WORDS, config, write

from fastlm import GRPO, CausalLMDataLoaders, causal_lm_learner, load_lm, train_tokenizer
from fastlm.cli.main import main
from fastlm.data.examples import examples_in

ANIMALS = {"cat": "sat", "dog": "ran", "owl": "sang", "tree": "late"}
pytestmark = pytest.mark.parametrize("seed", [0, 1])


def words(rng, n):
    return " ".join(rng.choices(WORDS, k=n))


def records(rng, n, answer):
    return [
        {"question": f"{(animal := rng.choice([*ANIMALS]))} {words(rng, 3)}", "answer": answer(animal)}
        for _ in range(n)
    ]


def story(animal):
    return f"the {animal} {ANIMALS[animal]} on the mat"


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    "A model of random words, and a chat model that tells a story about each animal."
    folder, rng = tmp_path_factory.mktemp("bases"), random.Random(9)
    tok = train_tokenizer([TEXT, "User: Assistant:\n\n" * 50], 330)
    torch.manual_seed(0)
    dls = CausalLMDataLoaders.from_texts([words(rng, 60) for _ in range(60)], tok, seq_len=64, seed=0, cache_dir=folder)
    text = causal_lm_learner(dls, config(n_layer=1, n_embd=64, n_head=4, n_positions=128, initializer_range=0.15))
    text.fit_steps(60, 1e-2)
    dls = CausalLMDataLoaders.from_chats(
        records(rng, 400, story), text.save_pretrained(folder / "text"), train_on="all", seed=0, cache_dir=folder
    )
    chat = causal_lm_learner(dls)
    chat.fit_steps(200, 1e-2)
    chat.save_pretrained(folder / "chat")
    return folder


def on_chats(base, seed, answer, n=160, constructor=CausalLMDataLoaders.from_chats, **options):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    train, valid = records(rng, n, answer), records(rng, 40, answer)
    train = [row for row in train if row["question"] not in {each["question"] for each in valid}]
    return causal_lm_learner(constructor(train, base, valid, seed=seed), **options)


def on_random_text(base, seed, n_documents, **options):
    rng = random.Random(seed)
    train, valid = ([words(rng, 60) for _ in range(n)] for n in (n_documents, 12))
    return causal_lm_learner(CausalLMDataLoaders.from_texts(train, base, valid, seq_len=64, seed=seed), **options)


def check(review, outcomes, never=()):
    said = " ".join(review.findings)
    assert review.outcome in outcomes.split(", "), said
    assert [claim for claim in never if re.search(claim, said)] == [], said
    assert said.count("Next:") <= 1
    screen = [line for text in repr(review).splitlines() for line in textwrap.wrap(text, 120) or [""]]
    assert len(screen) <= 32 and "review.html" in screen[-1]
    assert review.verdict == review.findings[0] == review.for_card()["verdict"]


def test_untrained_and_nan(bases, seed):
    learn = on_chats(bases / "chat", seed, story)
    check(learn.review(), "unchanged", ["better|worse|forgot"])
    learn.lm.model.transformer.ln_f.weight.data[0] = torch.nan
    check(learn.review(), "broken", ["better|worse|forgot|noise"])


def test_a_classifier_underfit_and_then_sound(bases, seed):
    learn = on_chats(bases / "text", seed, ANIMALS.get, replay=True)
    learn.fit_steps(6, 2e-3)
    check(learn.review(), "underfit, runs on, collapsed", ["Train less|It recites|is worse"])
    learn.fit_steps(120, 5e-3)
    review = learn.review()
    check(review, "better", ["Train|recites|forgot a lot"])
    assert review.grades_after.mean == learn.grade().mean > 0.9
    assert review.findings[1].startswith("On 40 held-out answers, exact_match went from")
    assert review.grades_before.mean < 0.4  # the base guesses among the four labels
    assert "than text" in review.verdict


def test_training_data_is_not_taken_for_held_out(bases, seed):
    learn = on_chats(bases / "text", seed, ANIMALS.get)
    learn.fit_steps(60, 5e-3)
    trained_on, new = records(random.Random(seed), 20, ANIMALS.get), records(random.Random(77), 20, ANIMALS.get)
    review = learn.review([*trained_on, *({**row, "question": f"{row['question']} cat cat"} for row in new)])
    check(review, "leaked", ["It is better"])
    assert review.findings[1].startswith("Training also has 20 of the 40 records")
    rng = random.Random(seed)
    texts = [words(rng, 60) for _ in range(8)]
    learn = on_random_text(bases / "text", seed, 8)
    learn.fit_steps(10, 3e-3)
    check(learn.review(texts), "leaked", ["It is better"])
    assert "training data too" not in " ".join(learn.review().findings)


def test_a_base_that_answers_at_length_is_not_marked_down_for_our_limit(bases, seed):
    def ends_right(answer, reference):
        return answer.split()[-1:] == [reference]

    first = on_chats(bases / "text", seed, lambda animal: f"{words(random.Random(0), 30)} it was late", n=40)
    first.fit_steps(110, 1e-2)
    learn = on_chats(first.save_pretrained("wordy"), seed, lambda _: "late", n=40)
    learn.fit_steps(40, 1e-2)
    review = learn.review(grader=ends_right)
    assert review.grades_before.mean == review.grades_after.mean == 1
    review = learn.review(grader=lambda answer, reference: "it was late" in answer)
    check(review, "worse", ["lower rate"])
    endless = on_chats(bases / "text", seed, ANIMALS.get)
    endless.fit_steps(80, 5e-3)
    review = endless.review(grader=ends_right)
    assert review.grades_before.n_cut > 30
    assert "That does not decide: the review cut answers" in review.findings[1]
    assert "It is better" not in review.verdict


def test_overfit_and_a_restored_best(bases, seed):
    learn = on_random_text(bases / "text", seed, 8)
    learn.fit_steps(70, 1e-2, valid_every=10)
    check(learn.review(), "overfit", ["longer|is better"])
    learn = on_random_text(bases / "text", seed, 8)
    learn.fit_steps(70, 1e-2, valid_every=10, cbs=SaveModelCallback())
    review = learn.review()
    check(review, "unclear, better, worse", ["has risen|past its best|Train less"])
    assert review.curves.kept < 70


def test_reciting_in_a_later_turn(bases, seed):
    rng = random.Random(seed)

    def chat():
        texts = ["cat", "the cat sat", words(rng, 2), words(rng, 7)]
        return [{"role": ["user", "assistant"][i % 2], "content": text} for i, text in enumerate(texts)]

    train, valid = ([chat() for _ in range(12)] for _ in range(2))
    learn = causal_lm_learner(CausalLMDataLoaders.from_chats(train, bases / "text", valid, seed=seed))
    learn.fit_steps(225, 1e-2)
    review = learn.review()
    check(review, "recites", ["longer"])
    assert review.memorised > 0.7
    check(learn.review([*train[:6], *valid[:6]]), "recites", ["It is better"])


def test_collapsed(bases, seed):
    learn = on_chats(bases / "chat", seed, lambda _: "it was late", n=8)
    learn.fit_steps(30, 5e-3)
    review = learn.review()
    check(review, "forgot", ["forgot little|recites"])
    assert review.changed_most.after.startswith("it was late")
    check(learn.review(records(random.Random(5), 30, story)), "collapsed", ["is better"])


def test_replay_is_not_advised_where_it_was_used(bases, seed):
    learn = on_chats(bases / "chat", seed, lambda _: "it was late", n=8, replay=["a"])
    learn.fit_steps(30, 5e-3)
    check(learn.review(), "forgot", ["replay=True"])


def test_never_stopping_and_long_answers_that_do(bases, seed):
    rng = random.Random(seed)
    learn = on_chats(bases / "text", seed, lambda animal: f"{animal} " + words(random.Random(0), 70), n=40)
    learn.fit_steps(110, 1e-2)
    review = learn.review()
    assert review.stopped == 1
    check(review, "better, forgot", ["run on|recites"])
    endless = CausalLMDataLoaders.from_texts(
        [" ".join(words(rng, 2) + " a" for _ in range(300))], bases / "text", seq_len=64
    )
    learn = causal_lm_learner(endless)
    learn.fit_steps(20, 3e-3)
    learn.dls = CausalLMDataLoaders.from_chats(records(rng, 60, story), learn.tokenizer, valid_pct=0.3)
    review = learn.review(base=False)
    assert review.stopped == 0
    assert re.search(r"Of the model's answers, \d+ were cut at the review's limit", review.scope)


def test_a_second_stage_is_compared_with_the_first(bases, seed):
    first = on_chats(bases / "text", seed, story)
    first.fit_steps(100, 1e-2)
    second = causal_lm_learner(first.dls, first.lm)
    check(second.review(), "unchanged")
    before = first.grade().mean
    second.fit_steps(2, 1e-5)
    review = second.review(grader=lambda answer, reference: answer == reference)
    assert review.grades_before.mean == before
    assert "after its earlier" in review.verdict


def test_preferences_and_a_reward_that_only_made_answers_longer(bases, seed):
    rng = random.Random(seed)
    first = on_chats(
        bases / "chat", seed, lambda animal: story(animal) if rng.random() < 0.3 else f"the {animal}", n=400
    )
    first.fit_steps(80, 3e-3)
    base = first.save_pretrained("terse")
    pairs = [
        each | {"chosen": story(animal := each["question"].split()[0]), "rejected": f"the {animal}"}
        for each in records(rng, 80, story)
    ]
    learn = causal_lm_learner(CausalLMDataLoaders.from_preferences(pairs, base, valid_pct=0.3, seed=seed))
    learn.fit_steps(8, 5e-4)
    assert re.search(r"Its \d+ answers are longer", " ".join(learn.review().findings))
    prompts = CausalLMDataLoaders.from_prompts(
        [each["question"] for each in pairs], base, valid_pct=0.3, bs=4, seed=seed
    )
    learn = causal_lm_learner(prompts, objective=GRPO(lambda answer, reference: min(len(answer), 20), max_new_tokens=8))
    learn.fit_steps(10, 1e-3)
    check(learn.review(), "only length")
    assert load_lm(learn.save_pretrained("out")).card_facts.review["verdict"] == learn.review().verdict


def test_a_model_that_can_only_guess_is_not_flattered_by_near_copies(bases, seed):
    rng = random.Random(seed)
    labelled = [(words(rng, 5), rng.choice([*ANIMALS])) for _ in range(60)]
    rows = [
        {"question": question + end, "answer": label} for question, label in labelled for end in ("", " ", ".", "?")
    ]
    learn = causal_lm_learner(CausalLMDataLoaders.from_chats(rows, bases / "chat", valid_pct=0.3, seed=seed))
    learn.fit_steps(400, 4e-3)
    assert learn.grade(learn.dls.train).mean > 0.6
    assert learn.grade().mean < 0.45


def test_a_labeller_is_called_that(bases, seed):
    from_labels = partial(CausalLMDataLoaders.from_labels, label_col="answer")
    learn = on_chats(bases / "chat", seed, ANIMALS.get, constructor=from_labels)
    learn.fit_steps(120, 1e-2, valid_every=60)
    review = learn.review()
    check(review, "better, baseline", ["forgot|for longer"])  # the first word decides, so a classifier is nearly right
    assert "fine for a labeller" in " ".join(review.findings)
    one_of_each = {example.reference: example.question for example in examples_in(learn.dls.valid_ds)}
    rows = [{"question": question, "answer": label} for label, question in one_of_each.items()]
    assert "labeller" in " ".join(learn.review(rows).findings)


def test_short_answers_that_several_questions_have_are_no_reciting(bases, seed):
    rng = random.Random(seed)
    facts = {words(rng, 3): words(rng, 2) for _ in range(12)}
    rows = [{"question": f"{lead} {key}", "answer": fact} for key, fact in facts.items() for lead in ("a", "the", "on")]
    learn = causal_lm_learner(CausalLMDataLoaders.from_chats(rows, bases / "chat", seed=seed))
    learn.fit_steps(400, 5e-3)
    assert learn.grade(learn.dls.train).mean > 0.9
    review = learn.review()
    assert not review.memorised
    assert "word for word" not in str(review)


def test_what_is_copied_from_the_prompt_is_no_reciting(bases, seed):
    rng = random.Random(seed)
    rows = [{"question": (text := words(rng, 3)), "answer": {"the words": text}} for _ in range(46)]
    learn = causal_lm_learner(CausalLMDataLoaders.from_chats(rows[:16], bases / "chat", rows[16:], seed=seed))
    learn.fit_steps(200, 5e-3)
    assert learn.grade(learn.dls.train).mean > 0.9
    assert "recites" not in " ".join(learn.review().findings)


def test_the_command_sees_a_run_that_is_past_its_best(bases, seed, capsys):
    rng = random.Random(seed)
    write({"train/a.txt": words(rng, 100), "valid/b.txt": words(rng, 400)})
    flags = f"--model {bases / 'text'} --seq-len 64 --lr 1e-2 --steps 60 --valid-every 10 --no-keep-best --seed {seed}"
    assert main(f"train corpus --out out {flags}".split()) == 0
    assert main(f"review out corpus --base {bases / 'text'}".split()) == 0
    assert "and has risen to" in capsys.readouterr().out


def test_a_labeller_that_only_knows_the_commonest_label_is_not_praised(bases, seed):
    rng = random.Random(seed)
    rows = [{"text": words(rng, 5), "label": "dog" if i % 20 == 0 else "cat"} for i in range(300)]
    learn = causal_lm_learner(CausalLMDataLoaders.from_labels(rows[:200], bases / "chat", rows[200:], seed=seed))
    learn.fit_steps(30, 3e-3)
    review = learn.review()
    check(review, "baseline, collapsed", ["is better|is now a labeller|Next"])
    assert review.verdict.startswith("It does not beat a baseline with no model (commonest answer 0.950, this model")


def test_the_next_step_is_the_baseline_or_the_wrong_labels(bases, seed):
    from_labels = partial(CausalLMDataLoaders.from_labels, label_col="answer")
    rng = random.Random(seed)
    for share_wrong, advice in [(0, "Use the baseline, TF-IDF classifier"), (0.15, "Read the labels in doubt")]:

        def label(animal, share_wrong=share_wrong):
            return rng.choice([*ANIMALS]) if rng.random() < share_wrong else animal

        rows = [
            row | {"question": f"{row['question'].split()[0]} {i}"} for i, row in enumerate(records(rng, 200, label))
        ]
        learn = causal_lm_learner(from_labels(rows, bases / "chat", valid_pct=0.2, seed=seed))
        learn.fit_steps(60, 5e-3)
        assert learn.review().next_step.startswith(advice)


def test_a_run_that_the_clock_cut_is_given_more_time(bases, seed, monkeypatch):
    learn, now = on_random_text(bases / "chat", seed, 400), [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now.append(now[-1] + 1e-6) or now[-1])
    learn.fine_tune(minutes=0.5, cbs=Callback(after_step=lambda _: now.append(now[-1] + 1)))
    assert learn.review().next_step == "Give it more time."
