"""A grade counts every record, says what also trained, and can be compared with another."""

import json
import re

import pandas as pd
import pytest
import sacrebleu
from helpers import LINES, learner, write

from fastlm import CausalLMDataLoaders, Graded, Grades, causal_lm_learner, chrf, exact_match, load_lm, same_json
from fastlm.cli.main import main
from fastlm.grades.graders import Answer
from fastlm.grades.grades import grades_of
from fastlm.runtime.messages import FastlmWarning
from fastlm.saving.task import Task
from fastlm.text.labels import Labels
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
    assert "The surest 70% of the answers, with a confidence of 0.9 or more, score 1.000" in str(Grades(table))
    assert "surest" not in str(Grades(table.assign(answer="a", score=1.0)))


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        ("rm -rf /*", "rm -rf ."),
        ("age>30", "age<30"),
        ("cp b c", "cp c b"),
        ("he ate a apple , john said", "He ate an apple, John said."),
    ],
)
def test_the_grader_of_free_text_sees_signs_order_and_letter_case(answer, reference):
    grader = Task().grader_for([f"{reference} and then some more"])
    grades = graded([answer, reference], [reference] * 2, grader)
    assert grades.grader == "chrf"
    assert 0 < grades.table.score[0] < grades.table.score[1] == 1
    assert "of which 50.0% are exact" in str(grades)
    assert str(grades).splitlines()[-3:] == ["Question:    q0", f"  answer:    {answer}", f"  reference: {reference}"]


def test_chrf_is_sacrebleus():
    answer, reference = "The cat sat on a mat.", "A cat was on the mat."
    assert chrf(answer, reference) == pytest.approx(sacrebleu.sentence_chrf(answer, [reference]).score / 100)


def test_any_right_answer_is_exact():
    example = Example(conversation_of("q"), "cat", ["a cat"])
    assert grades_of([example] * 2, [Answer(" a cat\n"), Answer("Cat")], chrf).exact == 0.5


def test_a_copy_of_the_question_stands_beside_the_grade(tok):
    rows = [{"question": f"{line[:30]} no {i}", "answer": f"{line[:30]} no. {i}"} for i, line in enumerate(LINES[:30])]
    learn = learner(CausalLMDataLoaders.from_chats(rows[:24], tok, rows[24:]))
    with pytest.warns(FastlmWarning, match="were cut"):
        grades = learn.grade(grader=chrf, max_new_tokens=2)
    copied = sum(chrf(row["question"], row["answer"]) for row in rows[24:]) / 6
    assert grades.baselines.index.tolist() == ["commonest answer", "copy of the question", "nearest training question"]
    assert grades.baselines["copy of the question"] == pytest.approx(copied)
    assert f"no model, copy of the question, scores {copied:.3f}. This does not beat it" in str(grades)


def test_a_classifier_stands_beside_a_labeller_and_on_its_card_without_text(tok):
    rows = [{"text": f"{n} {animal}s", "label": animal[0]} for n in range(20) for animal in ("cat", "dog", "owl")]
    learn = learner(CausalLMDataLoaders.from_labels(rows[:48], tok, rows[48:]))
    learn.fit_steps(1)
    assert learn.grade().baselines.to_dict() == pytest.approx(
        {"commonest answer": 1 / 3, "copy of the question": 0, "TF-IDF classifier": 1}
    )
    review = learn.review()
    assert review.findings[0].startswith("It does not beat a baseline with no model (TF-IDF classifier 1.000")
    folder = learn.save_pretrained("out")
    assert "| TF-IDF classifier | 1 |" in (folder / "README.md").read_text(encoding="utf-8")
    assert "cats" not in (folder / ".fastlm.json").read_text(encoding="utf-8")
    reopened = load_lm(folder).grade(rows[48:])
    assert "TF-IDF classifier" not in reopened.baselines
    assert "The best baseline with no model and no training rows, commonest answer, scores 0.333" in str(reopened)


def absolute_error(answer, reference):
    return abs(float(answer) - float(reference))


RATINGS = [{"question": f"film {i}", "answer": str(i % 5 + 0.5)} for i in range(20)]


def test_a_grader_that_is_upside_down_is_refused_everywhere(tok):
    dls = CausalLMDataLoaders.from_labels(RATINGS[:15], tok, RATINGS[15:], label_col="answer")
    learn, watched = learner(dls), learner(dls, metrics=Graded(absolute_error))
    for call in (
        lambda: learn.grade(grader=absolute_error),
        lambda: learn.review(grader=absolute_error),
        lambda: watched.fit(1),
    ):
        with pytest.raises(ValueError, match="scores the references themselves lowest"):
            call()
    grades = learn.grade(grader=lambda answer, reference: -absolute_error(answer, reference))
    assert grades.mean == pytest.approx(-grades.mean_absolute_error)
    assert grades.baselines["copy of the question"] <= grades.baselines["commonest answer"] < 0  # it is no number


def test_numbers_get_their_error_and_several_labels_their_precision_and_recall():
    assert "The mean absolute error is 0.75" in str(graded(["3", "5"], ["3.5", "4"]))
    assert "absolute error" not in str(graded(["1969-07-21"], ["1969-07-20"]))
    examples = [Example(conversation_of("q"), reference) for reference in ("late, torn", "lost")]
    answers = [Answer("late"), Answer("late, lost, torn")]
    grades = grades_of(examples, answers, exact_match, Labels(("late", "lost", "torn"), ", "))
    assert "precision is 0.500 and recall 0.667" in str(grades)


def test_a_stand_in_for_the_users_grader_says_so_in_the_result(tok):
    def same_initial(answer, reference):
        return answer[:1] == reference[:1]

    learn = learner(CausalLMDataLoaders.from_chats(ROWS, tok), metrics=Graded(same_initial, **ALWAYS_CAT))
    learn.fit_steps(1)
    lm = load_lm(learn.save_pretrained("out"))
    assert "This is fastlm's exact_match, and not your same_initial" in str(lm.grade(ROWS, **ALWAYS_CAT))
    assert lm.grade(ROWS, **ALWAYS_CAT).to_dict()["in_place_of"] == "same_initial"
    assert "not your" not in str(lm.grade(ROWS, same_initial, **ALWAYS_CAT))
    assert "not your same_initial" in " ".join(causal_lm_learner(learn.dls, "out").review(base=False).findings)


def test_a_printed_threshold_selects_the_printed_rows():
    confidences = [1 - 10 ** -(2 + i / 20) for i in range(100)]
    table = pd.DataFrame({"prompt": "q", "reference": "a", "answer": "a", "confidence": confidences})
    table["score"] = (table.index >= 25).astype(float)
    share, threshold = re.search(r"surest (\d+)% .* confidence of (\S+) or", str(Grades(table))).groups()
    assert 70 <= (table.confidence >= float(threshold)).sum() == int(share) <= 75
    for useless in ({"score": [0.0, 1.0] * 50}, {"score": table.confidence}, {"confidence": table.confidence / 1e6}):
        assert "surest" not in str(Grades(table.assign(**useless)))


def test_there_is_room_for_the_longest_reference_and_a_loop_is_called_that(tok):
    learn = learner(CausalLMDataLoaders.from_chats(ROWS, tok), settings={"n_layer": 1, "n_positions": 512})
    reference = " ".join(LINES[:40])
    with pytest.warns(FastlmWarning, match="They repeat themselves, so a higher limit would not help"):
        grades = learn.grade([{"question": "a", "answer": reference}], suppress_tokens=[tok.eos_token_id])
    assert len(tok.tokenize(grades.table.answer[0])) > len(tok.tokenize(reference)) > 256
    assert "1, of which 1 looped" in str(grades)


def test_an_overlap_comes_with_the_figure_without_it():
    grades = graded(["cat"] * 3 + ["dog"], ["cat"] * 4)
    grades.trained_on = [0]
    assert "Training also had 1 of these records. Without them it is 0.667" in str(grades)


def test_a_long_wrong_answer_is_cut_where_it_differs():
    start = "SELECT name FROM city AS CITYalias0 WHERE " * 4
    said = str(graded([f"{start}population > 150000"] * 2, [f"{start}population < 150000"] * 2, chrf))
    assert "population > 150000" in said
    assert "population < 150000" in said
    assert "×" not in said


def test_the_cards_baselines_are_graded_once_for_the_same_rows(tok):
    def grader(answer, reference):
        graded.append(answer)
        return answer == reference

    graded, rows = [], [{"question": f"cat {n}", "answer": f"dog {n}"} for n in range(12)]
    dls = CausalLMDataLoaders.from_chats(rows[:8], tok, rows[8:])
    learn = learner(dls, metrics=Graded(grader, max_new_tokens=1))
    learn.fine_tune(1)
    learn.fit_steps(1)
    assert graded.count("cat 11") == 1  # the copy of a question
    learn.dls = CausalLMDataLoaders.from_chats(rows[:8], tok, rows[10:])
    learn.fit_steps(1)
    assert graded.count("cat 11") == 2
    assert learn.lm.card_facts.baselines["measured"] == "grader on 2 validation conversations"
