import bz2
import csv
import gzip
import io
import json
import lzma

import pandas as pd
import pytest
from helpers import EOT, write
from hypothesis import given
from hypothesis import strategies as st

from fastlm.text import decoding as _decoding
from fastlm.text import json_files as _records
from fastlm.text.corpus_notes import CorpusNotes
from fastlm.text.decoding import ReadOptions
from fastlm.text.reader import documents, file_pieces

DOCS = ["Olá, mundo; 日本", 'two\nlines "quoted"', "007", "NA"]


def read(name, content, notes=None, **options):
    path = write({name: content}) / name
    return [
        text
        for text in documents(file_pieces(str(path), ReadOptions(**options), CorpusNotes() if notes is None else notes))
        if text
    ]


def as_csv(rows, **dialect):
    csv.writer(out := io.StringIO(), **dict(lineterminator="\n") | dialect).writerows(rows)
    return out.getvalue()


ROWS = [["id", "Text"], *enumerate(DOCS)]
FORMS = {
    "a.csv": as_csv(ROWS),
    "semicolons.CSV": as_csv(ROWS, delimiter=";"),
    "title.csv": as_csv([["My export, 2020"], [], *ROWS]),
    "padded-title.csv": as_csv([["My export", ""], ["", ""], *ROWS, ["", ""]], delimiter=";"),
    "excel.csv": "sep=;\n" + as_csv(ROWS, delimiter=";"),
    "one-column.csv": as_csv([["text"], *([doc] for doc in DOCS)]),
    "other-name.csv": as_csv([["n", "texto"], *enumerate(DOCS)]),
    "spaced.csv": "id, text\n" + "".join(f"1, {as_csv([[doc]])}" for doc in DOCS),
    "misnamed.tsv": as_csv(ROWS),
    "misnamed.jsonl": json.dumps([{"text": doc} for doc in DOCS]),
    "a.tsv": as_csv(ROWS, delimiter="\t"),
    "a.jsonl": "".join(json.dumps({"id": 1, "TEXT": doc}) + "\n\n" for doc in DOCS),
    "a.json": json.dumps([{"text": doc} for doc in DOCS], indent=1),
    "strings.json": json.dumps(DOCS, ensure_ascii=False),
    "lines.json": "\n".join(json.dumps({"text": doc}) for doc in DOCS),
    "AA/wiki_00": "\n".join(json.dumps({"title": "T", "text": doc}) for doc in DOCS),
    "a.txt": EOT.join(DOCS),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_documents(name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        for end in ("\n", "\r\n", "\r"):
            assert read(name, FORMS[name].replace("\n", end).encode(encoding)) == DOCS
    for suffix, module in {".gz": gzip, ".BZ2": bz2, ".xz": lzma}.items():
        assert read(name + suffix, module.compress(FORMS[name].encode())) == DOCS


def test_parquet():
    assert read("a.parquet", pd.DataFrame({"n": range(5), "body": [*DOCS, None]}).to_parquet()) == DOCS


def test_wiki_blocks():
    assert read("wiki_00", '<doc id="1">\nA\n\nb\n</doc>\n<doc id="2">\nC\n</doc>\n') == ["A\n\nb\n", "C\n"]


TEXTS = st.text(
    st.characters(codec="utf-8", exclude_categories=["Cc"], exclude_characters="\ufeff") | st.sampled_from('\n",;\t '),
    min_size=1,
).filter(str.strip)


@given(st.lists(TEXTS, min_size=1, max_size=6), st.integers(4, 40))
def test_any_text_survives_any_chunk_size(monkeypatch, docs, chunk):
    monkeypatch.setattr(_decoding, "_CHUNK", chunk)
    assert read("a.txt", EOT.join(docs).replace("\n", "\r\n")) == docs
    assert read("a.txt", EOT.join(docs), by_line=True) == [line for doc in docs for line in doc.split("\n") if line]
    assert read("a.json", json.dumps([{"text": doc, "n": 12345} for doc in docs])) == docs
    assert read("a.csv", as_csv([["id", "text"], *enumerate(docs)])) == docs


@pytest.mark.parametrize(
    ("name", "content", "message", "options", "expected"),
    [
        (
            "a.txt",
            "uma ação".encode("cp1252"),
            r"a\.txt.*offset 5.*encoding='cp1252'",
            {"encoding": "cp1252"},
            ["uma ação"],
        ),
        ("a.txt", b"x" * 300_000 + b"\xe9", "offset 300000", {"encoding": ["utf-8", "cp1252"]}, ["x" * 300_000 + "é"]),
        ("a.txt", "some words".encode("utf-16-le"), "utf-16-le", {"encoding": "utf-16-le"}, ["some words"]),
        ("a.csv", "title,body\nHi,some words\n", "several.*text_col='body'", {"text_col": "BODY"}, ["some words"]),
        ("a.csv", "id,text\n1,a\n2,b, c\n", r"a\.csv, line 3.*bad_rows", {"bad_rows": "skip"}, ["a"]),
        ("a.csv", "text,id\nbroken\nline,1\n", "line 2", {"bad_rows": "skip"}, ["line"]),
        ("a.csv", "text\nHello, world\n", "line 2.*delimiter=';'", {"delimiter": ";"}, ["Hello, world"]),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "line 2.*quoted=False", {"quoted": False}, ['"open', "b"]),
        ("a.csv", "1,It rained\n2,It froze\n", "header=False", {"header": False}, ["It rained", "It froze"]),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2", {"bad_rows": "skip"}, ["a"]),
        ("a.jsonl", '{"text": "a"}\n{"other": 1}\n', "line 2.*no 'text'", {"bad_rows": "skip"}, ["a"]),
    ],
    ids=range(11),
)
def test_an_ambiguous_file_names_the_argument_that_settles_it(name, content, message, options, expected):
    with pytest.raises(ValueError, match=message):
        read(name, content)
    assert read(name, content, **options) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '["a",\n"b"\n"c"]', "line 3"),
        ("a.json", '["a", "b', "not valid JSON"),
        ("a.json", "[" * 100_000, "nested"),
        ("a.jsonl", '{"text":"a","x":' + "[" * 300 + "]" * 300 + "}", "nested"),
        ("wiki_00", '<doc id="1">\nA\n', "never closed"),
        ("a.txt.gz", gzip.compress(b"abc" * 999)[:-12], "a.txt.gz cannot be read"),
        ("a.parquet", "no", "Parquet"),
    ],
    ids=range(7),
)
def test_a_broken_file_is_named(name, content, message):
    with pytest.raises((ValueError, OSError), match=message):
        read(name, content)


def test_long_cells_and_the_record_limit(monkeypatch):
    cell, limit = "long text " * 100_000, csv.field_size_limit()
    assert read("a.csv", as_csv([["text"], [cell]])) == [cell] == read("a.json", json.dumps([cell]))
    assert csv.field_size_limit() == limit
    for module in (_decoding, _records):
        monkeypatch.setattr(module, "MAX_RECORD", 1000)
    for name in ("a.jsonl", "a.json"):
        with pytest.raises(ValueError, match="limit of 1,000"):
            read(name, json.dumps(cell))


def test_an_unquoted_tsv_keeps_its_quotation_marks():
    assert read("a.tsv", 'id\ttext\n1\t"Go," she said\n') == ['"Go," she said']


def test_a_stray_word_does_not_make_numbers_a_text_column():
    assert read("a.csv", "n,body\n1,a b\nn/a,c\n3,d\n") == ["a b", "c", "d"]


def test_a_binary_file_is_noted():
    assert read("a.txt", bytes(range(256)) * 9, notes := CorpusNotes()) == []
    assert notes.in_words() == {"binary file": 1}
