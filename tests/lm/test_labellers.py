"""A model that was trained with `from_labels` is held to its labels, and no other model is."""

import json
from contextlib import suppress
from itertools import combinations
from pathlib import Path

import pandas as pd
import pytest
import torch
from fastai.callback.core import Callback, CancelFitException
from helpers import LINES, TEXT, Fail, learner, same, weights, write

from fastlm import CausalLMDataLoaders, causal_lm_learner, exact_match, load_lm, train_tokenizer
from fastlm.cli.main import main
from fastlm.lm.causal_lm import answerer_of
from fastlm.lm.constraints import Subsets
from fastlm.text.labels import Labels
from fastlm.tokens.prompts import PromptEncoder
from fastlm.tokens.templates import template_of

SMALL = {"n_layer": 1, "n_embd": 32, "n_positions": 64}
ANIMALS = ["cat", "dog", "owl"]


def rows_for(labels, n=8):
    "Each text starts with the animal that stands for its label."
    return [{"text": f"{animal} {line[:6]}", "label": label} for line in LINES[:n] for animal, label in labels.items()]


def loaders(tok, labels, /, **options):
    return CausalLMDataLoaders.from_labels(rows_for(labels), tok, seed=0, **options)


def trained(dls, steps=150):
    learn = learner(dls, settings=SMALL)
    learn.fit_steps(steps, 1e-2)
    return learn


def test_answers_that_repeat_are_not_held_to_those_of_training(tok):
    spellings = ["{}", "day {}", "the {}th"]
    rows = [{"question": form.format(n), "answer": str(n)} for n in range(10, 40) for form in spellings]
    learn = trained(CausalLMDataLoaders.from_chats(rows * 2, tok), steps=1)
    lm = load_lm(learn.save_pretrained("model"))
    assert lm.labels == []
    with pytest.warns(UserWarning, match="were cut"):
        assert lm.answer(["day 69"], max_new_tokens=5) == [lm.chat("day 69", temperature=0, max_new_tokens=5)]


@pytest.mark.parametrize("constructor, options", [("from_chats", {"chat_template": False}), ("from_labels", {})])
def test_completions_with_a_leading_space_are_learned_and_answered(tok, constructor, options):
    rows = [
        {"prompt": f"{row['text']} ->", "completion": f" {row['label']}"}
        for row in rows_for(dict(zip(ANIMALS, ANIMALS)))
    ]
    assert trained(getattr(CausalLMDataLoaders, constructor)(rows, tok, rows, **options)).grade().mean == 1


def test_labels_that_differ_in_case_are_answered_and_graded_apart(tok):
    units = {"cat": "mW", "dog": "MW", "owl": "kW"}
    learn = trained(loaders(tok, units, labels=units.values(), valid_pct=0), steps=300)
    assert learn.answer([row["text"] for row in rows_for(units, 1)]) == ["mW", "MW", "kW"]
    for grader in (None, exact_match):
        grades = learn.grade(rows_for({"cat": "MW", "dog": "MW", "owl": "KW"}), grader)
        assert (grades.grader, grades.mean) == ("exact_match", pytest.approx(2 / 3))
    assert grades.most_confused() == [("MW", "mW", 8)]
    assert grades.by_label.score.to_dict() == {"MW": 0.5, "kW": 1}


def test_labels_grow_are_replaced_when_listed_and_are_cleared_by_other_data(tok):
    learn = trained(loaders(tok, {"cat": "a", "dog": "b", "owl": "c"}), steps=1)

    def after_fit_on(dls):
        further = causal_lm_learner(dls, learn.save_pretrained("model"))
        further.fit_steps(1)
        return load_lm(further.save_pretrained("further"))

    grown = after_fit_on(loaders(tok, {"mat": "d", "tree": "e"}))
    assert grown.labels == ["a", "b", "c", "d", "e"]
    assert set(grown.answer(["cat"], temperature=99.0, top_p=1, n=200, seed=0)) == set(grown.labels)
    assert after_fit_on(loaders(tok, {"mat": "d"}, labels=["d", "a"])).labels == ["a", "d"]
    assert after_fit_on(CausalLMDataLoaders.from_texts(LINES, tok, seq_len=16)).labels == []
    same_rows = rows_for({"cat": "a", "dog": "b", "owl": "c"})
    assert (
        after_fit_on(CausalLMDataLoaders.from_chats(same_rows, tok, user_col="text", assistant_col="label")).labels
        == []
    )
    with pytest.raises(ValueError, match="'A', 'a' may be one label"):
        after_fit_on(loaders(tok, {"mat": "A"}))


@pytest.mark.filterwarnings("ignore:This fit took no optimizer step")
@pytest.mark.parametrize(
    "call",
    [
        lambda learn: learn.fine_tune(cbs=Fail(0)),
        lambda learn: learn.fine_tune(cbs=Fail(0, KeyboardInterrupt())),
        lambda learn: learn.fine_tune(1, cbs=Fail(0)),
        lambda learn: learn.fine_tune(no_such_keyword=1),
        lambda learn: learn.fit_steps(2, cbs=Fail(0)),
        lambda learn: learn.fit(1, cbs=Fail(0, CancelFitException())),
        lambda learn: learn.fit(0),
        lambda learn: learn.lr_find(num_it=6, show_plot=False, suggest_funcs=None),
        lambda learn: learn.grade(),
    ],
)
def test_a_call_that_takes_no_step_changes_nothing(tok, call):
    learn = trained(loaders(tok, {"cat": "a", "dog": "b"}), steps=1)
    before, known = weights(learn), learn.lm.provenance.to_dict()
    learn.dls = loaders(tok, {"mat": "d", "tree": "e"})
    with suppress(RuntimeError, KeyboardInterrupt, TypeError):
        call(learn)
    assert same(weights(learn), before)
    assert learn.lm.labels == ["a", "b"]
    assert learn.lm.provenance.to_dict() == known


def test_one_step_is_enough_to_have_the_labels_and_a_grade_before_it_is_held_to_them(tok):
    learn = learner(loaders(tok, {"cat": "a", "dog": "b"}), settings=SMALL)
    assert set(learn.grade().table.answer) <= {"a", "b"}
    assert learn.lm.labels == []
    with pytest.raises(RuntimeError, match="crash"):
        learn.fine_tune(cbs=Fail(1))
    assert learn.lm.labels == ["a", "b"]


def test_several_labels_are_answered_sorted_and_graded_as_sets(tok):
    faults = {"cat": ["torn", "late"], "dog": [], "owl": ["wet, or damp"]}
    learn = trained(loaders(tok, faults), steps=300)
    lm = load_lm(learn.save_pretrained("model"))
    assert lm.labels == ["late", "torn", "wet, or damp"]
    assert lm.answer([row["text"] for row in rows_for(faults, 1)]) == ["late, torn", "", "wet, or damp"]
    assert lm.grade(rows_for(faults)).mean == lm.grade(rows_for({"cat": "Torn,late"})).mean == 1
    grades = lm.grade(rows_for({"cat": ["late"], "owl": ["wet, or damp"]}))
    assert (grades.mean, grades.n_invented) == (0.5, 0)
    assert grades.by_label.score.to_dict() == {"late": 0, "wet, or damp": 1}
    review = learn.review(base=False)
    assert review.grades_after.mean == 1
    assert review.memorised is None  # it was not asked to recite


@pytest.mark.parametrize("delimiter", [", ", ";", " ", "|"])
@pytest.mark.parametrize("may_be_none", [False, True])
def test_the_tree_of_several_labels_has_each_subset_with_the_tokens_of_training(gpt2_tok, delimiter, may_be_none):
    names = ("(a)", "C++", "card", "card lost", "late.", "é")
    labels, asker = Labels(names, delimiter, may_be_none), PromptEncoder(template_of(gpt2_tok))
    tree = Subsets(asker, labels)

    def leaves(ids):
        following = tree.after(ids)
        return [leaf for token in list(following) for leaf in leaves((*ids, token))] if following else [ids]

    subsets = [subset for n in range(1 - may_be_none, 7) for subset in combinations(names, n)]
    expected = {tuple(asker.answer_ids(labels.join(subset))) for subset in subsets}
    assert set(leaves(())) == expected
    assert max(map(len, expected)) <= tree.longest


def test_an_untrained_model_gives_only_its_labels_and_never_none_unless_a_row_had_none(tok):
    learn = trained(loaders(tok, {"cat": "b;a", "dog": "c"}, label_delim=";"), steps=1)
    answers = learn.answer(LINES[:4], temperature=9.0, top_p=1, n=40, seed=0)
    assert set(answers) == {"a", "b", "c", "a;b", "a;c", "b;c", "a;b;c"}


@pytest.mark.parametrize("options", [{}, {"seq_len": 48}, {"system": "a cat"}])
def test_a_class_of_long_texts_trains_and_is_asked_as_it_trained(tok, options, capsys):
    rows = [(f"{line[:9]} {TEXT} {i}", "long") for i, line in enumerate(LINES[:8])]
    rows += [(f"{line[:4]} {i}", "a short one") for i, line in enumerate(LINES[:8])]
    dls = CausalLMDataLoaders.from_labels(rows, tok, valid_pct=0, **options)
    lm = load_lm(trained(dls).save_pretrained("model"))
    for (text, _), (x, y) in zip(rows, dls.train_ds, strict=True):
        assert answerer_of(lm, {}).prompt_ids(text) == x[: int((y != -100).nonzero()[0]) + 1].tolist()
    capsys.readouterr()
    assert lm.answer([text for text, _ in rows] + [rows[0][0] * 3000]) == [label for _, label in rows] + ["long"]
    assert "9 of the texts were too long, and lost their middle" in capsys.readouterr().err
    grades = lm.grade(rows)
    assert grades.mean == 1
    assert "8 of the texts were too long" in str(grades)


def test_numbers_and_several_columns_are_asked_as_they_trained(tok):
    table = pd.DataFrame({"zip": [12345, 1234], "city": ["mat", "tree"], "label": ["yes", "no"]}, index=[7, 3])
    for columns in ("zip", ["zip", "city"]):
        learn = trained(CausalLMDataLoaders.from_labels(table, tok, table, text_col=columns), steps=2)
        answers = learn.answer(table[columns], details=True)
        assert answers.confidence.tolist() == pytest.approx(learn.grade().table.confidence.tolist())
        assert answers.index.equals(table.index)
    with pytest.raises(ValueError, match="columns zip, city, and the table lacks one"):
        learn.answer(table[["zip"]])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    torch.manual_seed(0)
    dls = CausalLMDataLoaders.from_texts(
        LINES, train_tokenizer([TEXT], 300), cache_dir=tmp_path_factory.mktemp("cache")
    )
    return learner(dls, settings=SMALL).save_pretrained(tmp_path_factory.mktemp("base"))


SOUNDS = {"cat": "purr", "dog": "bark", "owl": "hoot"}


def _as_folders(table):
    write({f"{row.label}/{i}.txt": row.text for i, row in enumerate(table.itertuples())}, "data")
    return "data"


def _as_csv(table, **options):
    table.to_csv("data.csv", index=False, **options)
    return "data.csv"


@pytest.mark.parametrize(
    "save, flags, labels",
    [
        (
            lambda table: _as_csv(table.set_axis(["words", "sound"], axis=1).assign(A=1, B=2)),
            "--label-col sound",
            SOUNDS,
        ),
        (lambda table: _as_csv(table[["label", "text"]], header=False), "--label-col 0", SOUNDS),
        (lambda table: _as_csv(table.assign(n=7)), "--kind labels --text-col text --text-col n", SOUNDS),
        (_as_csv, "--label-delim |", {"cat": "purr|a", "dog": "", "owl": "a"}),
        (_as_folders, "--kind labels", SOUNDS),
    ],
    ids=["named", "no header", "two columns", "several", "folders"],
)
def test_a_labeller_from_a_shell_answers_grades_and_is_reviewed_with_no_flags(base, save, flags, labels, capsys):
    table = pd.DataFrame(rows_for(labels))
    data = save(table)
    assert main(f"train {data} --model {base} --out model --steps 300 --lr 1e-2 --seed 0 {flags}".split()) == 0
    capsys.readouterr()
    assert main(f"grade model {data} --json --base {base}".split()) == 0
    figures = json.loads(capsys.readouterr().out)
    assert (figures["n"], figures["n_invented"]) == (len(table), 0)
    assert figures["mean"] > 0.9
    assert main(f"review model {data} --base {base}".split()) == 0
    assert "held-out texts" in capsys.readouterr().out
    assert main(f"evaluate model {data} --json".split()) == 0
    assert json.loads(capsys.readouterr().out)["loss"] < 0.3
    new = _as_csv(table) if data == "data" else data
    assert main(f"answer model {new} --out done.jsonl".split()) == 0
    answers = [json.loads(line)["answer"] for line in Path("done.jsonl").read_text().splitlines()]
    assert answers == load_lm("model").grade(new).table.answer.tolist()


def test_a_labeller_of_a_table_with_no_header_answers_new_texts_in_any_column(base, capsys):
    _as_csv(pd.DataFrame(rows_for(SOUNDS)), header=False)
    assert main(f"train data.csv --kind labels --model {base} --out model --steps 200 --lr 1e-2".split()) == 0
    cat, dog = (row["text"].strip() for row in rows_for(SOUNDS)[:2])
    for content in (f"{cat}\n{dog}\n", f"7,{cat}\n8,{dog}\n", f"id,text\n7,{cat}\n8,{dog}\n"):
        Path("new.csv").write_text(content)
        assert main("answer model new.csv --out done.csv --overwrite".split()) == 0
        assert Path("done.csv").read_text().splitlines()[-2:] == [
            f"{line},{label}" for line, label in zip(content.splitlines()[-2:], ["purr", "bark"])
        ]
        assert len(Path("done.csv").read_text().splitlines()) == len(content.splitlines())


def test_a_labeller_of_numbers_is_not_asked_about_the_labels_beside_them(base):
    Path("data.csv").write_text("12345,yes\n1234,no\n54321,yes\n4321,no\n")
    assert main(f"train data.csv --kind labels --model {base} --out model --steps 100 --lr 1e-2".split()) == 0
    assert main("answer model data.csv --out done.csv --details".split()) == 0
    expected = load_lm("model").answer(["12345", "1234", "54321", "4321"], details=True).confidence
    assert pd.read_csv("done.csv", header=None)[3].tolist() == pytest.approx(expected.tolist(), rel=1e-3)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--label-col label --user-col text", "--user-col is for conversations"),
        ("--label-col label --kind text", "--label-col is for labels"),
        ("--kind labels", "Pass --labels with the whole set"),
    ],
)
def test_the_commands_name_their_own_flags(base, flags, message, capsys):
    data = _as_csv(pd.DataFrame(rows_for({"cat": "a", "dog": "A"})))
    assert main(f"report {data} --tokenizer {base} {flags}".split()) == 1
    assert message in capsys.readouterr().err


def test_a_labeller_still_scores_plain_text_and_conversations(tok):
    learn = trained(loaders(tok, SOUNDS), steps=1)
    plain = load_lm(learn.lm.model, learn.tokenizer)
    chats = [{"question": "cat", "answer": "it sat"}, {"question": "dog", "answer": "it sat"}]
    folder = write({"train/a.txt": LINES[0], "valid/b.txt": LINES[1]})
    for source in (TEXT[:99], LINES[:3], [{"text": LINES[0], "source": "a"}], folder, chats):
        assert learn.evaluate(source) == plain.evaluate(source)
    assert learn.grade(chats).by_label is None
    assert learn.review(LINES[:9], base=False).grades_after is None


def test_a_user_callback_sees_the_new_labels_during_the_fit(tok):
    seen = []
    learner(loaders(tok, SOUNDS), settings=SMALL).fit_steps(
        1, cbs=Callback(after_batch=lambda cb: seen.append(cb.lm.labels))
    )
    assert seen[0] == ["bark", "hoot", "purr"]
