"""Corpora as they are published: named splits, archives, wrappers and templates."""

import io
import json
import random
import shutil
import tarfile
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from helpers import EOT, LINES, TEXT, WORDS, learner, texts, write

from fastlm import CausalLMDataLoaders, CheckpointCallback, cache_size, clear_cache, train_tokenizer
from fastlm.cli.main import main
from fastlm.runtime.messages import FastlmWarning


def splits(dls):
    return [dl and texts(dl) for dl in (dls.train, dls.valid, dls.test)]


def whole(tok, name, content, **options):
    return texts(CausalLMDataLoaders.from_file(write({name: content}) / name, tok, valid_pct=0, **options).train)


@pytest.mark.parametrize(
    "names",
    [
        "train.txt valid.txt test.txt",
        "train/a.txt val/a.txt test/a.txt",
        "wiki.train.tokens wiki.valid.tokens wiki.test.tokens",
        "w/wiki.train.raw w/wiki.dev.raw w/wiki.test.raw",
        "Training/x/a.txt Validation/a.txt Testing/a.txt",
        "train-00000-of-00001.txt validation-00000-of-00001.txt test-00000-of-00001.txt",
        "myTrainSet/a.txt myValSet/a.txt myTestSet/a.txt",
    ],
)
def test_splits_by_name(tok, names):
    dls = CausalLMDataLoaders.from_folder(write(dict(zip(names.split(), ["cat", "dog", "owl"]))), tok)
    assert splits(dls) == [["cat"], ["dog"], ["owl"]]


def test_test_text_never_trains_and_a_title_is_no_split(tok):
    stories = {f"{name}.txt": name for name in ("the_train_robbery", "a_test_of_faith", "one", "two", "three")}
    dls = CausalLMDataLoaders.from_folder(write(stories | {"test.txt": "Ω"}), tok)
    train, valid, test = splits(dls)
    assert (sorted(train + valid), test) == (sorted(stories.values()), ["Ω"])
    assert "Ω" not in train_tokenizer(Path("corpus"), kind="char").get_vocab()
    assert CausalLMDataLoaders.from_folder(write(stories, "flat"), tok).test is None


def test_names_that_conflict(tok):
    with pytest.warns(FastlmWarning, match="conflict.*test.txt"):
        CausalLMDataLoaders.from_folder(write({"train/test.txt": "a", "valid/b.txt": "b"}, "a"), tok)
    with pytest.warns(FastlmWarning, match="neither.*dev"):
        CausalLMDataLoaders.from_folder(write({"train/a.txt": "a", "valid/b.txt": "b", "dev/c.txt": "c"}, "b"), tok)
    with pytest.raises(ValueError, match="train_test.txt names more than one split"):
        CausalLMDataLoaders.from_folder(write({"train_test.txt": "a", "valid.txt": "b"}, "c"), tok)


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_is_its_folder(tok, kind, capsys):
    files = {"corpus/train/a.txt": "a cat", "corpus/valid/b.txt": "a dog", "__MACOSX/corpus/train/a.txt": b"\0"}
    archive = shutil.make_archive("corpus", kind, write(files, "packed"))
    shutil.rmtree("packed")
    dls = CausalLMDataLoaders.from_folder(archive, tok)
    assert splits(dls) == [["a cat"], ["a dog"], None]
    assert {path.name for path in Path().iterdir()} == {"cache", Path(archive).name}
    assert main(["evaluate", str(learner(dls).save_pretrained("out")), archive, "--seq-len", "8"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(":")[0] for line in lines] == ["train", "valid"]
    assert all("in windows of 8" in line for line in lines)
    del dls
    clear_cache()
    assert cache_size() == 0


def test_an_archive_stays_inside_its_folder_and_its_limit(tok, monkeypatch):
    monkeypatch.setattr("fastlm.text.files.ALWAYS_ALLOWED", 10_000)
    for name, content, message in [
        ("../a.txt", "a", "outside"),
        ("/a.txt", "a", "outside"),
        ("a", "a" * 10**6, "limit"),
    ]:
        with zipfile.ZipFile("bad.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
        with pytest.raises(ValueError, match=message):
            CausalLMDataLoaders.from_folder("bad.zip", tok)
        assert cache_size() == 0
    link, file = tarfile.TarInfo("link.txt"), tarfile.TarInfo("a.txt")
    link.type, link.linkname, file.size = tarfile.SYMTYPE, "../elsewhere.txt", 3
    with tarfile.open("links.tar", "w") as tar:
        tar.addfile(link), tar.addfile(file, io.BytesIO(b"cat"))
    with pytest.warns(FastlmWarning, match="link.txt"):
        assert texts(CausalLMDataLoaders.from_folder("links.tar", tok, valid_pct=0).train) == ["cat"]


@pytest.mark.parametrize(
    "name, content, options",
    [
        ("a.json", '{"description": "Some sentences.", "sentences": ["One.", "Two."]}', {}),
        ("a.json", '{"data": [{"text": "One."}, {"text": "Two."}], "ids": [1, 2]}', {}),
        ("a.json", '{"a": {"b": [{"body": "One.", "n": NaN}, {"body": "Two."}]}, "c": ["x"]}', {"text_col": "body"}),
        ("a.json", '{"first": [{"text": "One."}, {"text": "Two."}], "other": ["x"]}', {"text_col": "first"}),
        ("a", '{"author": "x", "body": "One."}\n{"author": "y", "body": "Two."}', {"text_col": "body"}),
        ("a.json", '["One.",\n"Two.",\n]\n', {}),
        ("a.csv", "a1,One.\n7,Two.\n", {"header": False, "text_col": 1}),
    ],
)
def test_the_texts_are_found(tok, name, content, options):
    assert whole(tok, name, content, **options) == ["One.", "Two."]


@pytest.mark.parametrize(
    "name, content, options, message",
    [
        ("a.json", '{"poems": ["One."], "prose": ["Two, three."]}', {}, "several lists.*text_col='prose'"),
        ("a.json", '[{"id": "talk_1", "conversations": [{"from": "human", "value": "Hi"}]}]', {}, "from_chats"),
        ("a.json", '{"messages": [{"role": "user", "content": "Hi"}]}', {}, "from_chats"),
        ("a.csv", "Question,Answer\nWhy?,Because.\n", {}, "from_chats"),
        ("a.jsonl", '"a"\n"cut \\ud83d"', {}, "a.jsonl, line 2.*surrogate.*bad_rows"),
        ("a.json", '["a",\n"cut \\ud83d"]', {}, "a.json, line 2.*surrogate"),
        ("a.csv", "a1,A grey cat sat down.\n7,Rain fell all day.\n", {}, "line 1.*header=False"),
        ("a.csv", "1,A grey cat sat down.\n7,Rain fell all day.\n", {"text_col": 1}, "line 1.*header=False"),
        ("a.txt", b"one\ntwo\ncaf\xe9 au lait", {}, "a.txt, line 3.*offset 11"),
        ("a.xlsx", b"PK\3\4", {}, "workbook.*CSV"),
    ],
)
def test_what_is_refused_says_where_and_why(tok, name, content, options, message):
    with pytest.raises(ValueError, match=message):
        whole(tok, name, content, **options)


def test_half_an_emoji_can_be_skipped(tok):
    with pytest.warns(FastlmWarning, match="1 broken rows"):
        assert whole(tok, "a.jsonl", '"a"\n"cut \\ud83d"\n"b"', bad_rows="skip") == ["a", "b"]


@pytest.mark.parametrize("writer", ["to_csv", "to_parquet", "to_json", None])
def test_a_column_that_leaves_out_most_words_is_named(tok, writer):
    df = pd.DataFrame({"text": ["A title"] * 3, "body": [TEXT[:200]] * 3})
    with pytest.warns(FastlmWarning, match="most of their words outside the column 'text'"):
        if writer is None:
            CausalLMDataLoaders.from_df(df, tok)
        else:
            getattr(df, writer)(name := f"a.{writer[3:]}", **{"orient": "records"} if writer == "to_json" else {})
            CausalLMDataLoaders.from_file(name, tok)


def test_markers_on_lines_of_their_own_make_no_blank_document(tok):
    assert whole(tok, "a.txt", f"one\n{EOT}\ntwo\n{EOT}\n{EOT}\n") == ["one\n", "\ntwo\n"]


def test_text_with_escape_codes_is_not_binary(tok):
    assert whole(tok, "a.txt", "\x1b[31mred\x1b[0m") == ["\x1b[31mred\x1b[0m"]


def test_a_name_taken_as_text_is_warned_of(tok, dls):
    write({"my notes.txt": "a"})
    for name, attempt in [
        ("corpus/vaild.txt", learner(dls).evaluate),
        ("./corpsu", train_tokenizer),
        ("corpus/my notes.txt", lambda name: CausalLMDataLoaders.from_texts([name], tok)),
    ]:
        is_in_a_list = " " in name  # there every str is a text
        with (
            pytest.warns(FastlmWarning, match=f"{name}.*looks like a path")
            if is_in_a_list
            else pytest.raises(FileNotFoundError, match=name)
        ):
            attempt(name)


def test_our_own_output_is_not_corpus(tok, dls):
    root, learn = write({"a.txt": "cat", "out/b.txt": "dog"}), learner(dls)
    learn.fit_steps(1, cbs=CheckpointCallback(root / "out/checkpoints"))
    learn.save_pretrained(root / "out")
    assert texts(CausalLMDataLoaders.from_folder(root, tok, valid_pct=0).train) == ["cat", "dog"]


def test_boilerplate_is_told_from_a_leak(tok):
    draw, opening = random.Random(0), "Below is a record from the archive of the society, copied as it was found. "
    records = [opening * 2 + " ".join(draw.choices(WORDS, k=15)) for _ in range(60)]
    report = CausalLMDataLoaders.from_texts(records[:50], tok, records[50:]).report()
    assert report.overlap < 0.05 < 0.6 < report.boilerplate
    assert opening in report.examples["boilerplate"]
    with pytest.warns(FastlmWarning, match="leak"):
        report = CausalLMDataLoaders.from_texts(records[:55] * 30, tok, records[50:]).report()
    assert report.overlap == pytest.approx(0.5, abs=0.06)
    assert "also in training" in report.examples


def test_an_endless_run_of_spaces_is_refused(tok):
    with pytest.raises(ValueError, match="a.txt.*2,000,000"):
        whole(tok, "a.txt", "a" + " " * 15_000_000 + "b")


def test_messages_keep_users_words_and_no_escape_codes(tok, capsys):
    tok.save_pretrained("tok")
    write({"seq_len\x1b[2J.jsonl": json.dumps({"max_len": LINES[3], "cache_dir": TEXT})})
    assert main(["report", "corpus", "--tokenizer", "tok"]) == 1
    for line in (["report", "\x1b[2J"], ["report", "corpus", "--\x1b[2J"], ["report", r"C:\data"]):
        with pytest.raises(SystemExit):
            main(line)
    err = capsys.readouterr().err
    assert "\x1b" not in err and "Windows path" in err
    assert "seq_len\\x1b" in err and "'max_len'" in err and "--text-col 'cache_dir'" in err
    with pytest.raises(ValueError, match=r"seq_len\\x1b.*text_col='cache_dir'"):
        CausalLMDataLoaders.from_folder("corpus", tok)
