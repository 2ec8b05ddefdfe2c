import errno
import multiprocessing
import os
import pickle
import signal
from pathlib import Path

import pytest
from helpers import EOT, LINES, TEXT, loaders, texts, tokens, write
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from fastlm import CausalLMDataLoaders, cache_size, clear_cache, train_tokenizer
from fastlm.runtime.messages import FastlmWarning
from fastlm.text.spec import DataSpec
from fastlm.tokens import store
from fastlm.tokens.encoder import Encoder
from fastlm.tokens.packs import PackWriter
from fastlm.tokens.store import Store

FILES = {"train/a.txt": "cat", "train/b.txt": TEXT, "valid/c.txt": "owl"}


@pytest.fixture
def encoded(monkeypatch):
    "The texts that reach the tokenizer."
    seen, original = [], Encoder.encode
    monkeypatch.setattr(
        Encoder, "encode", lambda self, parts: seen.extend(part.text for part in parts) or original(self, parts)
    )
    return seen


def build(tok, **options):
    return CausalLMDataLoaders.from_folder("corpus", tok, **options)


def packs():
    return sorted(Path("cache").rglob("*.pack"), key=os.path.getsize)


def test_only_what_changed_is_tokenized_again(tok, encoded):
    write(FILES)
    build(tok), build(tok, seq_len=7)
    assert encoded == ["cat", TEXT, "owl"]
    before = os.stat("corpus/train/a.txt")
    write({"train/a.txt": "dog"})
    os.utime("corpus/train/a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert texts(build(tok).train) == ["dog", TEXT] and encoded[3:] == ["dog"]
    assert sorted(map(str, Path("corpus").rglob("*.*"))) == sorted(f"corpus/{name}" for name in FILES)


def test_a_changed_tokenizer_or_option_is_noticed(tok):
    write(FILES)
    before = tokens(build(tok).valid)
    assert tokens(build(tok, by_line=True).valid) == [0, *before] and texts(build(tok, max_len=9).train) == ["cat"]
    tok.add_tokens(["owl"])
    assert tokens(build(tok).valid) == [300, 0]


def test_outdated_packs_go_and_the_cache_can_be_cleared(tok):
    write(FILES)
    first, size = build(tok), cache_size()
    write({"valid/c.txt": "owl"})
    build(tok)
    assert cache_size() == size > 0
    write({"mine.txt": "keep"}, "cache")
    clear_cache()
    assert cache_size() == 0 and Path("cache/mine.txt").exists() and texts(first.valid) == ["owl"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda d: d[:9] + b"\xff" + d[10:],
        lambda d: d[: len(d) // 2],
        lambda d: b"",
        lambda d: d[:-90] + b"?" * 60 + d[-30:],
    ],
)
def test_a_damaged_pack_is_an_error_while_open_and_rebuilt_after(tok, damage):
    write(FILES)
    live, pack = build(tok), packs()[-1]
    data = pack.read_bytes()
    pack.write_bytes(damage(data))
    if damage(data)[:100] != data[:100] or len(damage(data)) != len(data):
        with pytest.raises(OSError, match="Make the DataLoaders again"):
            live.one_batch()
    assert texts(build(tok).train) == ["cat", TEXT]


def test_a_full_disk_is_named_and_leaves_nothing(tok, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write(FILES)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space.*cache_dir"):
        patch.setattr(PackWriter, "end_entry", full)
        build(tok)
    assert cache_size() == 0 and texts(build(tok).train) == ["cat", TEXT]


def _build_and_die(tok):
    store._PACK_TOKENS, original = 1, PackWriter.write
    PackWriter.write = lambda self, ids: os.kill(os.getpid(), signal.SIGKILL) if len(ids) > 9 else original(self, ids)
    build(tok)


def test_a_kill_keeps_finished_packs(tok, encoded):
    write(FILES)
    (child := multiprocessing.get_context("fork").Process(target=_build_and_die, args=(tok,))).start()
    child.join(60)
    assert child.exitcode == -signal.SIGKILL
    assert texts(build(tok).train) == ["cat", TEXT] and "cat" not in encoded and not list(Path("cache").rglob("*.tmp"))


def test_two_builders_share_the_work(tok):
    write(FILES)
    children = [multiprocessing.get_context("fork").Process(target=build, args=(tok,)) for _ in range(2)]
    for child in children:
        child.start()
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0, 0] and len(packs()) == 2
    assert texts(build(tok).train) == ["cat", TEXT]


@given(st.lists(st.text("ab é\n", max_size=30), min_size=1, max_size=20), st.integers(1, 25))
def test_the_stream_is_each_kept_document_and_one_eos(tok, monkeypatch, docs, max_len):
    monkeypatch.setattr(store, "_BATCH", 100)
    docs = ["a", *docs]
    kept = [ids for ids in map(tok.encode, docs) if 0 < len(ids) <= max_len]
    stream = Store(tok, DataSpec(max_len=max_len)).stream(docs, "test")
    assert stream.read(0, 9999).tolist() == [i for ids in kept for i in [*ids, 0]]
    assert sum(stream.origin.notes.counts.values()) == len(docs) - len(kept)


def test_ids_past_16_bits():
    backend = Tokenizer(models.WordLevel({f"w{i}": i for i in range(70_000)}, "w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    assert tokens(CausalLMDataLoaders.from_texts(["w69999 w1"], backend, ["w2"]).train) == [69_999, 1, 70_000]


@pytest.mark.parametrize(
    "first, n_words, last, end",
    [("w0", 65_535, 65_534, 65_535), ("w0", 65_536, 65_535, 65_536), ("</s>", 3, 70_000, 0)],
)
def test_added_tokens_and_gaps_count_towards_16_bits(first, n_words, last, end):
    vocab = {first: 0} | {f"w{i}": i for i in range(1, n_words - 1)} | {"last": last}
    backend = Tokenizer(models.WordLevel(vocab, "w1"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    assert tokens(CausalLMDataLoaders.from_texts(["last w1"], backend, ["w1"]).train) == [last, 1, end]


def test_a_bos_only_where_the_tokenizer_adds_one(tok):
    tok.add_special_tokens({"bos_token": "<s>"})
    assert 300 not in tokens(loaders(tok).train)
    tok.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 300)])
    for by_line in (False, True):
        assert texts(loaders(tok, by_line=by_line).valid) == [f"<s>{line}" for line in LINES[60:]]


def test_truncation_left_on_the_tokenizer_cuts_nothing(tok):
    tok(TEXT, truncation=True, max_length=3)
    write(FILES)
    assert texts(build(tok).train)[1] == TEXT


def test_the_marker_is_a_boundary_unless_special_tokens_stay_text():
    for literal in (False, True):
        dls = CausalLMDataLoaders.from_texts(
            [f"one{EOT}two"], "distilgpt2", ["x"], tokenizer_kwargs={"split_special_tokens": literal}
        )
        assert tokens(dls.train).count(50256) == 2 - literal


def test_text_that_cannot_be_kept_is_never_silent(tok):
    with pytest.raises(ValueError, match="surrogate"):
        CausalLMDataLoaders.from_texts(["a\ud800"], tok, ["b"])
    tok.backend_tokenizer.model = models.BPE({EOT: 0, "a": 1}, [])
    with pytest.warns(FastlmWarning, match="2 bytes that the tokenizer cannot encode"):
        CausalLMDataLoaders.from_texts(["aé"], tok, ["a"])


def test_loaders_pickle_small_and_name_a_missing_pack():
    big = CausalLMDataLoaders.from_texts([f"{i} {TEXT}" for i in range(200)], train_tokenizer([TEXT], kind="char"))
    data = pickle.dumps(big)
    assert len(data) < 20_000 and tokens(pickle.loads(data).valid) == tokens(big.valid)
    clear_cache()
    with pytest.raises(OSError, match="missing or damaged"):
        pickle.loads(data)
