"""A split that fastlm makes holds nothing on both sides, and stays put."""

import random
from collections import Counter
from pathlib import Path

import hypothesis
import pandas as pd
import pytest
from fastai.text.all import DataBlock, GrandparentSplitter, get_text_files
from helpers import LINES, TEXT, texts, write
from hypothesis import given, settings
from hypothesis import strategies as st

from fastlm import CausalLMBlock, CausalLMDataLoaders, train_tokenizer
from fastlm.data.examples import examples_in

TOKENIZER = train_tokenizer([TEXT], 300)
ENDINGS = ["", " ", ".", "?"]


def table(n, n_labels=4, seed=0):
    rng = random.Random(seed)
    return [{"question": f"question {i}", "answer": f"label {rng.randrange(n_labels)}"} for i in range(n)]


def sides(source, tokenizer=TOKENIZER, **options):
    dls = CausalLMDataLoaders.from_chats(source, tokenizer, **options)
    return [[(each.question, each.reference) for each in examples_in(dl.dataset)] for dl in dls.loaders]


def validating(source, **options):
    return {question for question, _ in sides(source, **options)[1]}


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.integers(0, 30), st.sampled_from(ENDINGS), st.booleans()), max_size=40), st.integers(-3, 3)
)
def test_no_question_is_on_both_sides_and_none_is_lost(copies, seed):
    records = table(31, seed=seed)
    for i, ending, shouted in copies[:10] + copies[::4]:
        question = f"question  {i}{ending}"
        records.append({"question": question.upper() if shouted else question, "answer": f"label {len(ending)}"})
    hypothesis.assume(max(Counter(i for i, _, _ in copies[:10] + copies[::4]).values(), default=0) < 7)
    train, valid = sides(records, seed=seed, valid_pct=0.3)
    assert sorted(train + valid) == sorted((record["question"], record["answer"]) for record in records)
    numbers = [{question.split()[1].rstrip(".?") for question, _ in side} for side in (train, valid)]
    assert numbers[1]
    assert numbers[0].isdisjoint(numbers[1])


@settings(max_examples=15)
@given(st.integers(0, 1000), st.sampled_from([1, 4, 1000]))
def test_a_split_stays_put(seed, n_labels):
    records, rng = table(100, n_labels, seed), random.Random(seed)
    first = validating(records)
    rng.shuffle(records)
    assert validating(records) == first
    assert len(first - validating(records[1:])) <= 1
    assert len(first - validating([*records, {"question": "new", "answer": "label 0"}])) <= 1
    records[0]["answer"] = "label 1"
    assert len(first - validating(records)) <= 2


def test_nine_of_ten_rows_stay_when_labels_are_mended_and_a_row_is_deleted():
    records = [{"question": f"question {i}", "answer": f"label {i % 2}"} for i in range(100)]
    spoiled = [record | {"answer": "label 0"} if i < 6 else record for i, record in enumerate(records)]
    assert len(validating(spoiled) & validating(records[:50] + records[51:])) >= 9


def test_records_of_one_common_question_part_by_their_answers():
    poems = list(dict.fromkeys(LINES))[:40]
    train, valid = sides([{"question": "Write a poem", "answer": poem} for poem in poems * 2])
    assert len(valid) == 8
    assert {*train}.isdisjoint(valid)


def test_every_route_and_every_tokenizer_gives_one_split_and_a_seed_gives_another():
    records = table(60)
    pd.DataFrame(records).to_csv("all.csv")
    write(
        {"a.csv": pd.DataFrame(records[30:]).to_csv(), "b.json": pd.DataFrame(records[:30]).to_json(orient="records")}
    )
    expected = validating(records)
    assert validating("all.csv") == validating("corpus") == validating(pd.DataFrame(records)) == expected
    assert validating(records, tokenizer=train_tokenizer([TEXT], 270)) == expected != validating(records, seed=1)


def test_equal_texts_stay_together_on_every_route():
    documents = list(dict.fromkeys(LINES))[:30] * 2
    pd.DataFrame({"text": documents[::-1]}).to_csv("all.csv")
    dls = CausalLMDataLoaders.from_texts(documents, TOKENIZER)
    assert len(texts(dls.valid)) == 6
    assert {*texts(dls.valid)}.isdisjoint(texts(dls.train))
    assert sorted(texts(CausalLMDataLoaders.from_file("all.csv", TOKENIZER).valid)) == sorted(texts(dls.valid))


@pytest.mark.parametrize("n_copies", [1, 2])
def test_one_long_text_validates_on_its_end(n_copies):
    long = " ".join(map(str, range(600)))
    dls = CausalLMDataLoaders.from_texts([long] * n_copies, TOKENIZER)
    (ending,) = {*texts(dls.valid)}
    assert long.endswith(ending)
    assert len(ending) == pytest.approx(len(long) / 10, rel=0.1)
    assert ending not in TOKENIZER.decode(dls.train_ds.stream.read(0, 9999))


def test_a_splitter_that_finds_nothing_points_to_ours(tok):
    for split in ("train", "valid"):
        Path("corpus", split).mkdir(parents=True)
        Path("corpus", split, "a.txt").write_text("the cat")
    block = DataBlock(CausalLMBlock(tok), get_items=get_text_files, splitter=GrandparentSplitter())
    with pytest.raises(ValueError, match="ParentSplitter"):
        block.dataloaders("corpus")
