"""Remembered words give the ids that the tokenizer gives for the whole text."""

import functools
import random

import pytest
from helpers import HARD, TEXT, tokens
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, trainers
from tokenizers import normalizers as n
from tokenizers import pre_tokenizers as p
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from fastlm import CausalLMDataLoaders
from fastlm.tokens import words as _words
from fastlm.tokens.encoder import Encoder, Part
from fastlm.tokens.words import WordMemo, word_memo

PIECES = [*HARD, *" " * 30, *"~～|▁¨\u200b\u0301\u0e33İΣ/,", "<l>", "<r>", "<n>", " ~ ", "t t"]
pieces = st.sampled_from(PIECES) | st.characters(codec="utf-8")
some_texts = st.lists(st.lists(pieces, max_size=40).map("".join), max_size=4)

LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BYTES, MARK = p.ByteLevel(add_prefix_space=False, use_regex=False), n.Replace(" ", "▁")
SPLIT = {
    "llama 3": ([], [p.Split(Regex(LLAMA_3), "isolated"), BYTES]),
    "tekken": ([n.NFC()], [p.Split(Regex(TEKKEN), "removed", invert=True), BYTES]),
    "prefix": ([], [p.Punctuation("contiguous"), p.Digits(), p.ByteLevel(add_prefix_space=True)]),
    "t5": ([n.NFKC()], [p.WhitespaceSplit(), p.Metaspace()]),
    "squeezed": ([n.NFKD(), n.StripAccents(), n.Strip(left=False), n.Replace(Regex(" {2,}"), "▁")], [p.Metaspace()]),
    "bert": ([n.BertNormalizer()], [p.BertPreTokenizer()]),
}
UNSPLIT = {
    "llama 2": ([n.Prepend("▁"), MARK], []),
    "mistral": ([], [p.Metaspace(prepend_scheme="first", split=False)]),
    "gemma": ([MARK], [p.Split(" ", "merged_with_previous")]),
    "char": ([n.Lowercase()], []),
}


@functools.cache
def spec_of(kind):
    "Merges are learned across words, so that a cut in a wrong place gives other ids."
    normalizers, splitters = (SPLIT | UNSPLIT)[kind]
    draw, backend = random.Random(0), Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
    backend.normalizer = n.Sequence(normalizers)
    byte_level = any(isinstance(step, p.ByteLevel) for step in splitters)
    backend.pre_tokenizer = BYTES if byte_level else None if kind == "char" else p.Metaspace(split=kind in UNSPLIT)
    lines = ["".join(draw.choices(PIECES, k=4)) for _ in range(2000)]
    size = 0 if kind == "char" else 500
    backend.train_from_iterator(
        lines, trainers.BpeTrainer(vocab_size=size, special_tokens=["<unk>"], show_progress=False)
    )
    backend.pre_tokenizer = p.Sequence(splitters)
    backend.add_special_tokens([AddedToken("<l", lstrip=True), AddedToken("<r>", rstrip=True), "t t"])
    if kind in UNSPLIT:
        backend.add_tokens([AddedToken("<n", normalized=True)])
    return backend.to_str()


def backend_of(kind):
    return Tokenizer.from_str(spec_of(kind))


memo_of = functools.cache(lambda kind: word_memo(backend_of(kind)))


def check(memo, texts):
    assert [ids.tolist() for ids in memo.encode(texts)] == [memo.backend.encode(text).ids for text in texts]


@pytest.mark.parametrize("kind", SPLIT | UNSPLIT)
@given(some_texts)
def test_the_same_ids(kind, texts):
    check(memo_of(kind), texts)


@pytest.mark.parametrize("kind", SPLIT | UNSPLIT)
def test_the_same_ids_on_much_text_and_across_unicode(kind):
    memo, draw = word_memo(backend_of(kind)), random.Random(1)
    check(memo, ["".join(draw.choices(PIECES, k=draw.randrange(60))) for _ in range(600)])
    codes = [*range(0x900), *range(0x2000, 0x2070), *range(0x900, 0xD800, 97), *range(0xE000, 0x20000, 97)]
    check(memo, ["{0} a{0} {0} \xa0{0}  {0}".format(chr(code)) for code in codes])
    check(memo, ["x cat dog owl"])
    assert {"dog", "owl"} <= memo.known.keys()


@pytest.mark.parametrize("strips", [False, True])
def test_sentencepieces_own_normalizer(strips):
    "It drops some characters, and some others only after a no-break space."
    backend, draw = Encoder(AutoTokenizer.from_pretrained("google-t5/t5-small")).backend, random.Random(2)
    if strips:
        backend.normalizer = n.Sequence([backend.normalizer, n.Strip(left=False), n.Replace(Regex(" {2,}"), "▁")])
        backend.pre_tokenizer = p.Metaspace(prepend_scheme="first")
    texts = ["".join(draw.choices(PIECES, k=20)) for _ in range(500)]
    check(word_memo(backend), [*texts, "aa \x85\x01\xa0\u0e33 \n", "\x85\xa0\u0301   aa"])


def test_no_cut_inside_a_token_or_after_a_dropped_character():
    vocab = {token: i for i, token in enumerate(["▁", "a", "b", "~", "a▁", "▁b"])}
    backend = Tokenizer(models.BPE(vocab, [("a", "▁"), ("▁", "b")]))
    backend.normalizer = MARK
    check(word_memo(backend), ["b a b aé b b"])


@pytest.mark.parametrize(
    "change",
    [
        lambda b: setattr(b, "normalizer", n.Replace("a b", "c")),
        lambda b: setattr(b, "pre_tokenizer", p.Split(Regex(r"\w+ \w+|\s+"), "isolated")),
        lambda b: setattr(b, "pre_tokenizer", p.Split(Regex(LLAMA_3), "merged_with_next")),
        lambda b: setattr(b, "pre_tokenizer", BYTES),
        lambda b: setattr(b.model, "dropout", 0.1),
        lambda b: b.add_tokens([AddedToken("cat", single_word=True, normalized=False)]),
        lambda b: b.add_tokens(["é"]),
    ],
)
def test_tokenizers_that_may_look_across_a_space_are_refused(change):
    backend = backend_of("t5")
    assert word_memo(backend)
    change(backend)
    assert word_memo(backend) is None


@pytest.mark.parametrize("repeats", [1, 9])
def test_a_full_memory_is_emptied_and_kept_in_use_if_it_paid(monkeypatch, repeats):
    monkeypatch.setattr(_words, "MEMORY", 100_000)
    encoder = Encoder(PreTrainedTokenizerFast(tokenizer_object=backend_of("llama 2")))
    text = " ".join(f"theowlsang{i}1" for i in range(30_000 // repeats)) * repeats
    for _ in range(2):
        assert encoder.encode([Part(text, True)])[0].tolist() == encoder.backend.encode(text).ids
        assert not encoder.memo.known and encoder.memo.pays == (repeats > 1)


@pytest.mark.parametrize("kind", ["llama 2", "llama 3"])
def test_a_large_corpus_is_stored_through_the_memo(monkeypatch, kind):
    used, encode = [], WordMemo.encode
    monkeypatch.setattr(WordMemo, "encode", lambda self, texts: used.extend(texts) or encode(self, texts))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend_of(kind), eos_token="<eos>", pad_token="<eos>")
    tokenizer.backend_tokenizer.model.ignore_merges = kind == "llama 3"
    text = (TEXT + "".join(PIECES).replace("\r", "")) * 200  # the reader rewrites line ends
    dls = CausalLMDataLoaders.from_texts([text], tokenizer, [TEXT])
    assert len(used) > 3 and tokens(dls.train) == [*tokenizer.encode(text), tokenizer.eos_token_id]
