import functools
import inspect
import json
import tracemalloc
from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from fastai.text.all import ColReader, ColSplitter, DataBlock, get_text_files
from helpers import EOT, LINES, TEXT, learner, loaders, texts, tokens, write
from hypothesis import given
from hypothesis import strategies as st

from fastlm import CausalLMBlock, CausalLMDataLoaders, ParentSplitter, causal_lm_learner, train_tokenizer
from fastlm.data.layouts import shuffled
from fastlm.runtime.messages import FastlmWarning


def pairs(dl):
    return Counter(pair for x, y in dl for pair in zip(x[y != -100].tolist(), y[y != -100].tolist()))


def test_folders_at_any_depth_under_a_parent_named_train(tok):
    files = {
        "train/a.txt": "cat",
        "train/sub/b.TXT": "dog",
        "Valid/train/c.txt": "owl",
        "train/.DS_Store": b"\0",
        "train/.ipynb_checkpoints/a.txt": "old",
    }
    root = write(files, "train")
    block = DataBlock(blocks=CausalLMBlock(tok), get_items=get_text_files, splitter=ParentSplitter())
    for dls in (CausalLMDataLoaders.from_folder(root, tok), block.dataloaders(root, bs=4)):
        assert (texts(dls.train), texts(dls.valid)) == (["cat", "dog"], ["owl"])
        assert len(dls.train) == 1 and dls.tokenizer is tok and dls.report().valid.files == 1


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train/a.txt": "a", "more/b.txt": "b"}, "validation split is empty.*'valid'.*more/"),
        ({"valid/b.txt": "b"}, "training split is empty"),
        ({"train/a.txt": "a", "valid/b.pdf": "b"}, "validation.*b.pdf"),
        ({"train/a.txt": "a", "valid/b.txt": ""}, "validation split is empty.*empty documents"),
        ({"a.pdf": "a"}, "a.pdf"),
    ],
)
def test_a_missing_or_empty_split_is_named(tok, files, message):
    with pytest.raises(ValueError, match=message):
        CausalLMDataLoaders.from_folder(write(files), tok)


def test_skipped_files_are_reported(tok):
    root = write({"train/a.txt": "a", "train/b.txt": bytes(99), "train/c.py": "c", "valid/d.txt": "d", "e.txt": "e"})
    for _ in range(2):  # from the cache too
        with pytest.warns(FastlmWarning) as caught:
            report = CausalLMDataLoaders.from_folder(root, tok).report()
        assert len(caught) == 3 and sorted(
            file[-4:] for files in report.train.skipped_files.values() for file in files
        ) == [".txt", ".txt", "c.py"]
    with pytest.warns(FastlmWarning, match="e.txt"):
        ParentSplitter()(get_text_files(root))


def test_training_on_both_splits_says_so(tok, capsys):
    dls = CausalLMDataLoaders.from_folder(
        write({"train/a.txt": "a", "valid/b.txt": "b"}), tok, train=["train", "valid"]
    )
    assert (texts(dls.train), texts(dls.valid)) == (
        ["a", "b"],
        ["b"],
    ) and "both trains and validates" in capsys.readouterr().err


@given(st.integers(1, 40), st.integers(1, 9), st.booleans())
def test_every_target_comes_exactly_once(tok, seq_len, bs, by_line):
    dls = loaders(tok, seq_len=seq_len, bs=bs, by_line=by_line)
    for dl, lines in [(dls.train, LINES[:60]), (dls.valid, LINES[60:])]:
        ids = [0] * by_line + [i for line in lines for i in [*tok.encode(line), 0]]
        assert pairs(dl) == Counter(zip(ids, ids[1:])) and len(list(dl)) == len(dl)
        assert all(x.dtype == y.dtype == torch.int64 and x.shape == y.shape and x.shape[1] <= seq_len for x, y in dl)


@given(st.integers(1, 3000), st.integers(0, 99))
def test_a_shuffle_is_a_permutation(n, seed):
    assert sorted(shuffled(np.arange(n), n, [seed])) == list(range(n))


def test_shuffling_ten_billion_tokens_needs_no_list():
    tracemalloc.start()
    rows, peak = shuffled(np.arange(4096), 10**10 // 64, [0]), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6 and len(set(rows)) == 4096 and rows.max() > 10**8


def test_order_changes_each_epoch_and_follows_the_seed(tok):
    def epoch(dl):
        return [x.tolist() for x, _ in dl]

    first, second = loaders(tok), loaders(tok)
    second.show_batch()
    assert epoch(first.train) == (once := epoch(second.train)) != epoch(second.train)
    assert once != epoch(loaders(tok, seed=1).train) and epoch(first.valid) == epoch(first.valid)


@pytest.mark.parametrize("n", [1, 7, 8, 9])
def test_a_tiny_corpus_trains(n):
    learn = learner(CausalLMDataLoaders.from_texts(["a" * n], train_tokenizer(["ab"], kind="char"), ["b"], seq_len=8))
    learn.fit(1)
    assert len(learn.recorder.losses) == 1 and np.isfinite(list(learn.final_record)).all()


@given(st.integers(1, 9), st.floats(0.01, 0.99), st.sampled_from([3, 1500]))
def test_valid_pct_is_never_empty_or_overlapping(n, share, length):
    tok, docs = train_tokenizer(["abcdefghi"], kind="char"), [letter * length for letter in "abcdefghi"[:n]]
    dls = CausalLMDataLoaders.from_texts(docs, tok, valid_pct=share)
    assert (
        len(dls.train)
        and len(dls.valid)
        and Counter(tokens(dls.train) + tokens(dls.valid)) == Counter(tok.encode(EOT.join([*docs, ""])))
    )


def test_a_file_validates_on_its_end(tok):
    path, ids = write({"a.txt": TEXT}) / "a.txt", [*tok.encode(TEXT), 0]
    dls = CausalLMDataLoaders.from_file(path, tok)
    assert tokens(dls.train) + tokens(dls.valid) == ids and len(tokens(dls.valid)) == round(len(ids) / 10)
    by_line = (
        CausalLMDataLoaders.from_file(path, tok, by_line=True),
        CausalLMDataLoaders.from_texts(LINES, tok, by_line=True),
    )
    assert texts(by_line[0].valid) == texts(by_line[1].valid)  # lines are documents, wherever they come from


def test_every_kind_of_source(tok):
    table = datasets.Dataset.from_dict({"id": range(70), "text": LINES})
    for source in (
        LINES,
        iter(LINES),
        lambda: iter(LINES),
        table,
        table.to_iterable_dataset(),
        table["text"],
        pd.Series(LINES),
        np.array(LINES),
    ):
        dls = CausalLMDataLoaders.from_texts(source, tok, ["x"])
        assert texts(dls.train) == LINES and pairs(dls.train) == pairs(dls.train)


def test_data_frames(tok):
    df = pd.DataFrame({"Body": ["a", None, "b", "c"], "held out": ["False", "false", "TRUE", "0"]}, index=[7, 7, 1, 0])
    dls = CausalLMDataLoaders.from_df(df, tok, valid_col="held out")
    assert (texts(dls.train), texts(dls.valid), dls.report().train.skipped) == (
        ["a", "c"],
        ["b"],
        {"empty documents": 1},
    )
    df = pd.DataFrame({"text": ["a", "b"], "is_valid": [False, True]})
    assert texts(
        DataBlock(CausalLMBlock(tok), get_x=ColReader("text"), splitter=ColSplitter()).dataloaders(df).valid
    ) == ["b"]


def test_lines_are_batched_with_little_padding(tok):
    dls = CausalLMDataLoaders.from_texts(LINES * 60, tok, ["a"], by_line=True, bs=32)
    assert torch.cat([(y == -100).flatten() for _, y in dls.train]).float().mean() < 0.05


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers(tok, monkeypatch, method):
    monkeypatch.setattr(
        torch.utils.data, "DataLoader", functools.partial(torch.utils.data.DataLoader, multiprocessing_context=method)
    )
    workers = 2 if method == "fork" else 1
    assert [y.tolist() for _, y in loaders(tok, num_workers=workers).train] == [
        y.tolist() for _, y in loaders(tok).train
    ]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"seqlen": 4}, TypeError),
        ({"bs": 0}, ValueError),
        ({"seq_len": 2.5}, ValueError),
        ({"encoding": "nope"}, ValueError),
    ],
)
def test_bad_keywords(tok, options, error):
    with pytest.raises(error):
        loaders(tok, **options)
    with pytest.raises(error):
        DataBlock(CausalLMBlock(tok)).dataloaders(LINES, **options)


def test_a_bare_text_is_not_a_list_of_characters(tok):
    assert texts(CausalLMDataLoaders.from_texts(TEXT, tok, valid_pct=0).train) == [TEXT]


def test_every_verb_takes_a_path_as_a_str_or_a_path(tok):
    rows = "".join(f"{line[:9]},cat\n" for line in LINES[:20])
    write({"train.csv": f"q,a\n{rows}", "test.csv": "q,a\nthe,cat\nowl,dog\n", "corpus.txt": TEXT}, ".")
    dls = CausalLMDataLoaders.from_chats("train.csv", tok, user_col="q", assistant_col="a")
    learner(dls).save_pretrained("base")
    learn = causal_lm_learner(dls, "base", replay="corpus.txt")
    learn.fit_steps(1)
    for source in ("test.csv", Path("test.csv")):
        assert len(learn.grade(source, choices=["cat", "dog"]).table) == 2
        assert learn.review(source).after.loss == pytest.approx(learn.evaluate(source).loss)
    for verb in (learn.grade, learn.review, learn.evaluate, train_tokenizer):
        with pytest.raises(FileNotFoundError, match="tset.csv"):
            verb("tset.csv")


@pytest.mark.parametrize("name", ["folder", "file", "df", "texts", "chats", "preferences", "prompts"])
def test_a_constructor_shows_every_keyword(name):
    parameters = inspect.signature(getattr(CausalLMDataLoaders, f"from_{name}")).parameters
    assert {"bs", "seq_len", "encoding", "cache_dir", "num_workers", "valid_pct"} <= parameters.keys()
    assert not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())


def test_the_report(tok, dls):
    report = dls.report()
    assert (report.train.documents, report.train.tokens, report.train.steps) == (
        60,
        len(tokens(dls.train)),
        len(dls.train),
    )
    assert (
        report.train.bytes == len("".join(LINES[:60]))
        and sum(report.train.lengths.values()) == 60
        and report.overlap < 0.05
    )
    assert json.loads(json.dumps(report.to_dict()))["valid"]["documents"] == 10
    with pytest.warns(FastlmWarning, match="leak"):
        half = CausalLMDataLoaders.from_texts([TEXT[:1200]], tok, [TEXT[600:1800]]).report()
    assert half.overlap == pytest.approx(0.5, abs=0.05)


def test_the_report_notices_a_tokenizer_that_does_not_fit(gpt2_tok):
    for tok in (gpt2_tok, train_tokenizer([TEXT], kind="char")):
        with pytest.warns(FastlmWarning, match="fits this text badly"):
            report = CausalLMDataLoaders.from_texts(["Было поздно. " * 30], tok, ["a"]).report()
    assert report.train.unknown_tokens == 300


def test_shown_text_stays_text(tok, capsys):
    dls = CausalLMDataLoaders.from_texts(["<b>\x1b[31mred"], tok, ["<b>\x1b[31mred"])
    dls.show_batch(), learner(dls).show_results()
    out = capsys.readouterr().out
    assert out.count("<b>\\x1b[31mred") == 2 and "\x1b" not in out
