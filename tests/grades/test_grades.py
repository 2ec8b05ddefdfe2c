"""A grade counts every record, says what also trained, and can be compared with another."""

import json

import pandas as pd
import pytest
from helpers import LINES, learner, write

from fastlm import CausalLMDataLoaders, Graded, Grades, exact_match, load_lm, same_json
from fastlm.cli.main import main
from fastlm.grades.graders import Answer
from fastlm.grades.grades import grades_of
from fastlm.tokens.prompts import Example, conversation_of

ROWS = [{"question": f"{i} {line[:6]}", "answer": ["cat", "dog"][i % 2]} for i, line in enumerate(LINES[:40])]
ALWAYS_CAT = {"choices": ["cat"]}


def graded(answers, references, grader=exact_match):
    examples = [Example(conversation_of(f"q{i}"), reference) for i, reference in enumerate(references)]
    return grades_of(examples, [*map(Answer, answers)], grader)


def test_records_that_are_too_long_stay_in_the_denominator(tok):
    valid = [{"question": f"{i} " + "é" * [0, 0, 9, 40][i % 4], "answer": "cat"} for i in range(40)]
    learn = learner(
        CausalLMDataLoaders.from_chats(ROWS, tok, valid, seq_len=32), metrics=Graded(exact_match, **ALWAYS_CAT)
    )
    assert len(learn.dls.valid_ds) == 20
    for grades in (learn.grade(**ALWAYS_CAT), learn.grade(valid, **ALWAYS_CAT)):
        assert (len(grades.table), grades.mean) == (40, 0.75)
        assert "10 could not be answered or scored, and count as wrong" in str(grades)
    assert learn.validate()[-1] == 0.75
    assert "Of 40 held-out conversations, 40 were answered and 20 were scored" in learn.review().scope


@pytest.mark.filterwarnings("ignore:A leak")
def test_report_grade_review_and_fit_have_one_measure_of_overlap(tok, capsys):
    valid = [{"question": f"{row['question'].upper()}?", "answer": "owl"} for row in ROWS[:3]] + ROWS[33:]
    dls = CausalLMDataLoaders.from_chats(ROWS[:30], tok, valid)
    learn = learner(dls, metrics=Graded(exact_match, **ALWAYS_CAT))
    learn.fit_steps(1)
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert "exact_match 0.300 (95% interval 0.108 to 0.603) over 10 answers" in last_line
    review = learn.review()
    for said in (last_line, review.findings[1]):
        assert "Training also has 3 of the 10 records" in said
    assert "held-out" not in " ".join([*review.findings, review.scope])
    assert dls.report().overlap == 0.3
    for lm in (learn, load_lm(learn.save_pretrained("out"))):
        assert "Training also had 3 of these records" in str(lm.grade(valid, **ALWAYS_CAT))
    assert not load_lm(learn.save_gguf("out.gguf")).task.seen


def test_a_base_that_trained_on_the_reviewed_rows_is_named(tok):
    old = learner(CausalLMDataLoaders.from_chats(ROWS, tok, valid_pct=0))
    old.fit_steps(1)
    review = learner(CausalLMDataLoaders.from_chats(ROWS, tok)).review(base=old.save_pretrained("old"))
    assert "The base trained on 4 of the reviewed records, which flatters it." in review.findings
    assert "held-out" not in review.verdict


def test_two_runs_are_compared_row_by_row():
    references = ["cat"] * 40
    old, new = graded(["dog"] * 20 + ["cat"] * 20, references), graded(["cat"] * 39 + ["owl"], references)
    change = new.versus(old)
    assert (change.change, len(change.fixed), change.broken.answer.tolist()) == (0.475, 20, ["owl"])
    assert change.interval.low < 0.475 < change.interval.high
    assert "better, by more than noise" in str(change)
    assert "worse, by more than noise" in str(old.versus(new))
    assert "not to be told from noise" in str(graded(references, references).versus(new))
    with pytest.raises(ValueError, match="not of the same records"):
        new.versus(graded(references, ["dog"] * 40))
    with pytest.raises(ValueError, match="Use one grader"):
        new.versus(graded(references, references, same_json))


def test_json_is_graded_by_key_and_a_mistake_shows_the_keys_that_differ():
    reference = {"name": "The very long name of a restaurant by the river", "area": "centre"}
    answers = [reference, *[reference | {"area": "river"}] * 2, reference | {"food": "fish"}]
    grades = graded([*map(json.dumps, answers), "{oops"], [json.dumps(reference)] * 5, same_json)
    assert (grades.mean, grades.parsed, grades.fields.to_dict()) == (0.2, 0.8, {"area": 0.4, "name": 0.8})
    assert """2 × '{"area": "river", …}' for '{"area": "centre", …}'""" in str(grades)
    assert graded(["cat"], ["cat"]).fields is None


def test_long_answers_show_where_they_differ_and_right_ones_are_not_the_worst():
    assert "ends well" in str(graded(["word " * 20 + "ends well"] * 2, ["word " * 20 + "stops"] * 2))
    assert not graded(["cat", "dog"], ["cat", "dog"]).worst_answers().rows


def test_the_command_writes_its_answers_and_compares(tok, capsys):
    learn = learner(CausalLMDataLoaders.from_chats(ROWS, tok))
    learn.save_pretrained("old")
    learn.fit_steps(1)
    learn.save_pretrained("new")
    write({"test.csv": "question,answer\n=1,cat\nowl,dog\n"}, ".")
    command = "grade new test.csv --choices cat dog --base old --out graded.csv".split()
    assert main(command) == 0
    assert "on 2 records: not to be told from noise" in capsys.readouterr().out
    table = pd.read_csv("graded.csv")
    assert table.prompt.tolist() == ["'=1", "owl"]
    assert {"answer", "score", "old_answer", "old_score"} <= {*table}
    assert main(command) == 1
    assert main([*command, "--overwrite", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["versus"]["n_fixed"] == (table.score > table.old_score).sum()


def test_the_surest_answers_are_given_with_a_confidence_that_they_reach():
    answers = {"answer": ["a"] * 7 + ["b"] * 3, "score": [1.0] * 7 + [0.0] * 3, "confidence": [0.997] * 7 + [0.5] * 3}
    table = pd.DataFrame({"prompt": list("qrstuvwxyz"), "reference": "a"} | answers)
    assert "The surest 70% of the answers, with a confidence of 0.99 or more, score 1.000" in str(Grades(table))
    assert "surest" not in str(Grades(table.assign(answer="a", score=1.0)))
