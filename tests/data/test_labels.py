"""`from_labels` takes labels as people have them, and nothing else gives a model any."""

import json
import random
import shutil
from collections import Counter

import datasets
import pandas as pd
import pytest
from helpers import EOT, LINES, TEXT, write
from hypothesis import given, settings
from hypothesis import strategies as st

from fastlm import CausalLMDataLoaders, train_tokenizer
from fastlm.data.examples import examples_in
from fastlm.runtime.messages import FastlmWarning
from fastlm.text.labels import Labels

TOKENIZER = train_tokenizer([TEXT], 300)
SMS = [("see you at 9", "ham"), ("you have won", "spam"), ("call me, please", "ham"), ("win a car", "spam")]


def labelled(source, **options):
    return CausalLMDataLoaders.from_labels(source, TOKENIZER, **{"valid_pct": 0} | options)


def pairs(dl):
    return [(each.question, each.reference) for each in examples_in(dl.dataset)]


def read(source, **options):
    return pairs(labelled(source, **options).train)


def with_labels(cells):
    return [{"text": f"text {i}", "label": cell} for i, cell in enumerate(cells)]


@pytest.mark.parametrize(
    "cells",
    [
        ["spam", "ham"] * 1000 + ["hamm"],
        ["a label of eighty characters " + "x" * 51, "short"] * 3,
        list(range(8)) * 3,
        [f"class {n}" for n in range(1000)] * 2,
        ["only once", "also once", "C++", "日本語", "=1+1", "(0, 18]", "-1"],
    ],
    ids=["a typo", "long", "numbers", "a thousand", "rare"],
)
def test_every_label_is_kept(cells):
    dls = labelled(with_labels(cells), valid_pct=0.1)
    assert dls.labels == sorted(set(map(str, cells)))
    assert {label for _, label in pairs(dls.train)} == set(dls.labels)


@pytest.mark.parametrize(
    "content, options",
    [
        ("text,label\n{rows}", {}),
        ("Message,Kind\n{rows}", {}),
        ("Customer message,Kind of it\n{rows}", {"label_col": "kind of it"}),
        ("A report\nsms,label\n{rows}", {}),
        ("sms,kind\n{rows}", {"text_col": 0, "label_col": 1}),
        ("{rows}", {}),
        ("{flipped}", {}),
        ("{flipped}", {"label_col": 0}),
        ("{flipped}", {"label_col": 0, "text_col": 1, "header": False}),
        (",kind,sms\n{numbered}", {}),
        ("{trailing}", {}),
        ("sms,kind\n{rows}\nsms,kind", {}),
    ],
)
def test_a_table_is_read_however_it_names_its_columns(content, options):
    flipped = [f'{label},"{text}"' for text, label in SMS]
    rows = {
        "rows": "\n".join(f'"{text}",{label}' for text, label in SMS),
        "flipped": "\n".join(flipped),
        "trailing": "\n".join(f"{row}," for row in flipped),
        "numbered": "\n".join(f"{i},{row}" for i, row in enumerate(flipped)),
    }
    assert read(write({"sms.csv": content.format(**rows)}) / "sms.csv", **options) == SMS


def test_every_kind_of_source_gives_the_same_rows(capsys):
    table = pd.DataFrame(SMS, columns=["sms", "kind"])
    table.to_json("a.jsonl", orient="records", lines=True)
    table.to_json("a.json", orient="records")
    table.to_parquet("a.parquet")
    table.to_csv("a.tsv", sep="\t", index=False)
    sources = ["a.jsonl", "a.json", "a.parquet", "a.tsv", table, table.astype({"kind": "category"}), SMS, iter(SMS)]
    for source in [*sources, datasets.Dataset.from_pandas(table)]:
        assert read(source) == SMS
    assert "2 labels, in column 'kind' for the texts in 'sms': ham, spam." in capsys.readouterr().err


def test_the_label_is_found_where_the_first_rows_do_not_repeat_one():
    rows = [{"a": f"class {i % 200}", "b": f"text {max(i, 1)}"} for i in range(400)]
    assert len(labelled(rows).labels) == 200


@pytest.mark.parametrize(
    "source, options, message",
    [
        ([{"a": "x y", "b": "p"}, {"a": "y z", "b": "q"}], {}, "which column holds the labels.*label_col"),
        ([{"text": "x y", "b": "p", "c": "q"}], {}, "'text', 'b', 'c'. Pass label_col"),
        ([{"id": 1, "text": "x y"}], {}, "Pass label_col"),
        ([{"label": "p", "b": "x y", "c": "y z"}], {}, "several text columns.*text_col"),
        (SMS, {"label_col": "kind"}, "no column 'kind'"),
        (SMS, {"label_col": [0, 1]}, "one column"),
        (SMS, {"labels": "ham"}, "a list of all the labels"),
        (with_labels([[0, 1, 0], [1, 0, 0]]), {}, "one-hot"),
        (with_labels([None, ""]), {}, "2 × rows with no label"),
        (with_labels([[], []]), {}, "No training row has a label"),
        ([], {}, "no rows"),
        (SMS, {"text_col": [0, 1], "label_col": 1}, "both the text and the label"),
        (with_labels(["a", "</think>"]), {}, "'</think>' would be read as a thought"),
        (with_labels(["a", f"a{EOT}"]), {}, "or as the end of a turn"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(source, options, message):
    with pytest.raises(ValueError, match=message):
        labelled(source, **options)


def test_a_header_that_is_also_a_label_is_asked_about():
    path = write({"a.csv": "email,spam\nwin a car,spam\ncall me,ham\n"}) / "a.csv"
    with pytest.raises(ValueError, match="header or a row.*label_col.*header=False"):
        labelled(path)
    assert read(path, label_col="spam") == [("win a car", "spam"), ("call me", "ham")]


def test_a_text_may_have_several_columns_and_one_that_is_left_out_is_named(capsys):
    rows = [{"premise": "A cat sat.", "claim": "It ran.", "label": 0, "id": "a b"}]
    assert read(rows, text_col=["premise", 1]) == [("premise: A cat sat.\nclaim: It ran.", "0")]
    assert "Left out" not in capsys.readouterr().err
    read(rows, text_col="premise")
    assert (
        "1 rows' text in the column 'claim'. If it is part of the text, list it in text_col" in capsys.readouterr().err
    )


def test_spellings_of_a_label_are_an_error_until_the_set_is_listed():
    rows = with_labels(["spam", "Spam", "SPAM", "ham"])
    with pytest.raises(ValueError, match="'SPAM', 'Spam', 'spam' may be one label or several. Pass labels"):
        labelled(rows)
    with pytest.raises(ValueError, match="may be one label"):
        labelled(rows[::3], valid=rows[1:2])
    assert [label for _, label in read(rows, labels=["spam", "ham"])] == ["spam"] * 3 + ["ham"]
    assert labelled(with_labels(["news", "news ", " news"])).labels == ["news"]
    with pytest.raises(ValueError, match=r"'cafe\\u0301', 'café' may be one label"):
        labelled(with_labels(["cafe\u0301", "caf\xe9"]))
    assert read(with_labels(["cafe\u0301"]), labels=["caf\xe9"]) == [("text 0", "caf\xe9")]


def test_listed_labels_are_the_whole_set():
    assert labelled(with_labels(["mW", "MW", "KW"]), labels=["mW", "MW", "kW", "GW"]).labels == ["GW", "MW", "kW", "mW"]
    rows = with_labels(["mW", "MW", "mw", "kW", "mW"])
    with pytest.raises(ValueError, match="item 2: 'mw' is not one of labels"):
        labelled(rows, labels=["mW", "MW", "kW"])
    with pytest.warns(FastlmWarning, match="1 broken rows"):
        assert len(read(rows, labels=["mW", "MW", "kW"], bad_rows="skip")) == 4


def test_labels_that_a_tokenizer_cannot_tell_apart_are_refused():
    lowering = train_tokenizer([TEXT], 300, lowercase=True)
    with pytest.raises(ValueError, match="'MW' and 'mW' the same tokens"):
        CausalLMDataLoaders.from_labels(with_labels(["mW", "MW"]), lowering, valid_pct=0, labels=["mW", "MW"])


def test_whole_numbers_are_the_same_labels_beside_a_gap():
    table = pd.DataFrame(with_labels([1, None, 0]))
    table.to_csv("a.csv", index=False)
    assert labelled(table).labels == labelled("a.csv", labels=[0, 1]).labels == ["0", "1"]
    with pytest.raises(ValueError, match="'1', '1.0' may be one label"):
        labelled(with_labels(["1", "1.0"]))


def test_rows_with_no_label_or_no_text_are_skipped_and_counted(capsys):
    rows = [{"text": "nobody labelled it", "id": 1}, *with_labels(["a", None, " ", float("nan"), "b"])]
    dls = labelled([*rows, {"text": " ", "label": "a"}])
    assert pairs(dls.train) == [("text 0", "a"), ("text 4", "b")]
    assert dls.report().train.skipped == {"rows with no label": 4, "rows with no text": 1}
    assert "4 rows with no label" in capsys.readouterr().err


@pytest.mark.parametrize(
    "cells, expected", [([1, -1, 0], ["pos", "neg"]), ([[1, 0], [], [1]], ["neg, pos", "", "pos"])]
)
def test_a_class_label_gives_its_names(cells, expected):
    classes = datasets.ClassLabel(names=["neg", "pos"])
    label = datasets.List(classes) if isinstance(cells[0], list) else classes
    dataset = datasets.Dataset.from_list(
        with_labels(cells), datasets.Features(text=datasets.Value("string"), label=label)
    )
    dataset.to_parquet("a.parquet")
    for source in (dataset, dataset.with_format("numpy"), dataset.to_iterable_dataset(), lambda: dataset, "a.parquet"):
        assert [label for _, label in read(source)] == expected


def test_several_labels_are_sorted_however_they_were_written(capsys):
    rows = with_labels([["torn", "late"], [], ["late"]])
    pd.DataFrame(rows).to_csv("a.csv", index=False)
    studio = with_labels([{"choices": ["torn", "late"]}, {"choices": []}, "late"])
    for source in (rows, "a.csv", studio, with_labels([{"torn", "late"}, (), {"late"}])):
        assert [label for _, label in read(source)] == ["late, torn", "", "late"]
    assert "2 labels, in column 'label' for the texts in 'text': late, torn. A text may have several, or none." in (
        capsys.readouterr().err
    )
    delimited = labelled(with_labels(["torn; late;torn", "", None, "late"]), label_delim=";")
    assert [label for _, label in pairs(delimited.train)] == ["late;torn", "", "late"]
    assert delimited.labels == ["late", "torn"]


@given(
    st.sets(st.text("abc, |", min_size=1, max_size=4).map(lambda text: f"<{text}>"), min_size=1, max_size=5),
    st.sampled_from([", ", ",", " ", "||", "\n"]),
    st.integers(0, 5),
)
def test_joined_labels_part_again(names, delimiter, n):
    labels = Labels(tuple(sorted(names)), delimiter)
    assert labels.split(labels.join(labels.names[:n][::-1])) == list(labels.names[:n])


def test_texts_are_labelled_by_their_folders():
    files = {f"{split}/{label}/{i}.txt": text for split in ("train", "test") for i, (text, label) in enumerate(SMS)}
    root = write(files | {"README": "About it.", "train/urls.txt": "a", "train/ham/9.txt": ""}, "sms")
    for source in (root, shutil.make_archive("sms", "zip", ".", "sms")):
        with pytest.warns(FastlmWarning, match="1 file.*not a text in a class's folder.*urls.txt"):
            dls = labelled(source, valid_pct=0.5)
        assert sorted(pairs(dls.train) + pairs(dls.valid)) == sorted(pairs(dls.test)) == sorted(SMS)
        assert dls.report().train.skipped["rows with no text"] == 1


def test_a_class_or_a_file_may_have_the_name_of_a_split():
    files = {
        "car/test.txt": "a car",
        "car/train.txt": f"a{EOT}van",
        "train/1.txt": "a train",
        "test/valid.txt": "a test",
    }
    dls = labelled(write(files))
    assert pairs(dls.train) == [("a car", "car"), (f"a{EOT}van", "car"), ("a test", "test"), ("a train", "train")]
    assert dls.test is None


def test_a_valid_folder_validates_and_a_table_may_stand_in_for_it():
    root = write({"train/a/1.txt": "one", "train/b/2.txt": "two", "valid/a/3.txt": "three"})
    assert pairs(labelled(root, valid_pct=0.1).valid) == [("three", "a")]
    assert pairs(labelled(root / "train", valid=with_labels(["b"])).valid) == [("text 0", "b")]
    assert pairs(labelled(SMS, valid=root / "valid").valid) == [("three", "a")]


@pytest.mark.parametrize("files", [{"a.txt": "one"}, {"train/a.txt": "one", "valid/b.txt": "two"}])
def test_a_folder_with_no_classes_is_refused(files):
    with pytest.raises(ValueError, match="holds no labels.*a folder of texts for each label"):
        labelled(write(files))


@pytest.mark.parametrize("constructor", ["from_labels", "from_chats", "from_file"])
def test_label_studios_full_export_is_named(constructor):
    result = [{"value": {"choices": ["spam"]}, "from_name": "kind", "type": "choices"}]
    task = {"id": 1, "annotations": [{"result": result}], "data": {"text": "you have won"}, "file_upload": "a b.csv"}
    with pytest.raises(ValueError, match="Label Studio's full JSON export.*JSON-MIN or CSV"):
        getattr(CausalLMDataLoaders, constructor)(write({"a.json": json.dumps([task])}) / "a.json", TOKENIZER)


@pytest.mark.parametrize("constructor", ["from_chats", "from_file"])
def test_a_column_that_is_not_learned_is_named(constructor, capsys):
    path = write({"a.csv": "Text,Language\nthe cat,English\nle chat,French\n"}) / "a.csv"
    getattr(CausalLMDataLoaders, constructor)(path, TOKENIZER, valid_pct=0)
    assert (
        "Only 'Text' is learned, as plain text. To learn 'Language' from it, use from_labels" in capsys.readouterr().err
    )


def test_conversations_that_look_like_labels_get_one_line_and_nothing_else(capsys):
    rows = [{"question": f"text {i}", "answer": "ab"[i % 2]} for i in range(40)]
    dls = CausalLMDataLoaders.from_chats(rows, TOKENIZER)
    (line,) = capsys.readouterr().err.splitlines()
    assert "40 questions have only 2 different answers. If those are labels, from_labels" in line
    assert dls.labels == []
    unlike = CausalLMDataLoaders.from_chats([row | {"answer": row["question"]} for row in rows], TOKENIZER)
    assert [text for text, _ in pairs(unlike.valid)] == [text for text, _ in pairs(dls.valid)]
    assert capsys.readouterr().err == ""


@settings(max_examples=10)
@given(st.lists(st.integers(2, 30), min_size=2, max_size=6), st.sampled_from([0.1, 0.5, 0.9]))
def test_each_label_has_its_share_and_a_row_that_trains(counts, valid_pct):
    dls = labelled(with_labels([label for label, n in enumerate(counts) for _ in range(n)]), valid_pct=valid_pct)
    validating = Counter(label for _, label in pairs(dls.valid))
    for label, n in enumerate(counts):
        n_valid = validating[str(label)]
        assert abs(n_valid - n * valid_pct) <= 1
        assert n_valid < n
        assert n_valid or n * valid_pct < 0.5


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 20), st.sets(st.sampled_from("abcdef"), max_size=3)), min_size=8, max_size=30))
def test_a_split_of_several_labels_loses_none_and_shares_no_text(rows):
    rows = [{"text": f"text {n}", "label": sorted(labels)} for n, labels in [*dict(rows).items(), (0, "a")]]
    rows += [{"text": f"more {n}", "label": ["a"]} for n in range(8)]
    dls = labelled(rows, valid_pct=0.8)
    train, valid = pairs(dls.train), pairs(dls.valid)
    assert len(train) + len(valid) == len(rows)
    assert valid
    assert {text for text, _ in train}.isdisjoint(text for text, _ in valid)
    assert dls.labels == sorted({label for row in rows for label in row["label"]})


def test_a_split_of_labels_stays_put():
    rows = with_labels([i % 4 for i in range(100)])
    first = set(pairs(labelled(rows, valid_pct=0.2).valid))
    random.Random(0).shuffle(rows)
    rows[0] = rows[0] | {"label": (rows[0]["label"] + 1) % 4}
    assert len(first - set(pairs(labelled(rows[:-1], valid_pct=0.2).valid))) <= 2


def test_a_long_text_loses_its_middle_and_no_row_is_skipped(capsys):
    long = f"FIRST {' '.join(LINES) * 200} LAST"
    dls = labelled([(long, "long"), (long[:9], "short")], label_col=1, seq_len=64, shuffle=False)
    assert "To fit seq_len=64, 1 of 2 texts lost their middle." in capsys.readouterr().err
    (cut, label), (whole, _) = dls.decode_batch(dls.one_batch())
    assert cut.startswith("User:\nFIRST")
    assert cut.endswith("LAST\n\nAssistant:\nlong")
    assert (label, whole) == (f"long{EOT}", f"User:\n{long[:9]}\n\nAssistant:\nshort")
    assert 58 <= dls.one_batch()[0].shape[1] <= 64
    assert dls.report().train.cut == 1
    with pytest.raises(ValueError, match="no room for a text.*Raise seq_len"):
        labelled(SMS, seq_len=16)


def test_with_no_template_a_label_has_the_same_tokens_after_any_text():
    dls = labelled([("a c", "at"), ("the ", "at")], label_col=1, chat_template=False)
    assert [y[y != -100].tolist() for _, y in dls.train_ds] == [[*TOKENIZER.encode("at"), TOKENIZER.eos_token_id]] * 2
