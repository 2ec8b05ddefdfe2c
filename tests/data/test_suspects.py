"""The report finds wrong labels before training, and is quiet where it cannot know."""

import json
import random

from helpers import WORDS

from fastlm import CausalLMDataLoaders

TOPICS = ["refund", "delivery", "password", "invoice", "warranty", "discount"]


def rows_on_topics(seed=0):
    rng = random.Random(seed)
    return [
        {"text": f"{' '.join(rng.choices(WORDS, k=4))} {topic} {n}", "label": topic}
        for topic in TOPICS
        for n in range(40)
    ]


def report_of(rows, tok):
    return CausalLMDataLoaders.from_labels(rows, tok, valid_pct=0).report()


def test_changed_labels_are_listed_first(tok):
    rows = rows_on_topics()
    changed = {row["text"]: row["label"] for row in rows[::10]}
    for row in rows[::10]:
        row["label"] = TOPICS[TOPICS.index(row["label"]) - 1]
    report = report_of(rows, tok)
    first = report.suspects[:20]
    assert first.columns.tolist() == ["text", "label", "likelier"]
    assert (first.text.map(changed) == first.likelier).sum() >= 18
    assert "some labels may be wrong" in str(report)
    assert first.text[0] in str(report)
    assert json.loads(json.dumps(report.to_dict()))["suspects"][0]["text"] == first.text[0]


def test_clean_labels_and_labels_that_it_cannot_learn_raise_no_alarm(tok):
    rng = random.Random(0)
    unlearnable = [row | {"label": rng.choice(["yes", "yes", "no"])} for row in rows_on_topics()]
    for rows in (rows_on_topics(), unlearnable, rows_on_topics()[:3]):
        report = report_of(rows, tok)
        assert report.suspects.empty
        assert report.warnings == []
        assert "doubt" not in str(report)


def test_a_text_with_two_labels_is_listed(tok):
    rows = [*rows_on_topics(), {"text": "Money back!", "label": "refund"}, {"text": "money back", "label": "discount"}]
    report = report_of([*rows, rows[0]], tok)
    assert report.conflicts.values.tolist() == [["Money back!", ["discount", "refund"]]]
    assert "1 training text has different labels" in str(report)
