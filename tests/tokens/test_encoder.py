import functools
import random
import sys

import numpy as np
import pytest
from helpers import HARD, TEXT, WORDS
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from fastlm import train_tokenizer
from fastlm.tokens import encoder as _encoder
from fastlm.tokens.encoder import Encoder, Part, fast_bpe

hard_text = st.lists(st.sampled_from(HARD) | st.characters(codec="utf-8"), max_size=60).map("".join)


FAST = ["gpt2", "pythia", "smollm", "qwen"]


def byte_level(kind):
    "Its merges are learned across words, so that a text split at any other place gets other ids."
    backend, draw = Tokenizer(models.BPE()), random.Random(0)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = set(pre_tokenizers.ByteLevel.alphabet()) - ({"Ą", "ñ"} if kind == "smollm" else set())  # 0x04, 0xf1
    backend.train_from_iterator(
        ["".join(draw.choices(HARD[len(WORDS) - 3 :], k=3)) for _ in range(3000)],
        trainers.BpeTrainer(vocab_size=900, initial_alphabet=[*alphabet], special_tokens=["<b>"], show_progress=False),
    )
    words = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind != "qwen")
    first = (
        pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated") if kind == "qwen" else pre_tokenizers.Digits(True)
    )
    backend.pre_tokenizer = words if kind == "pythia" else pre_tokenizers.Sequence([first, words])
    if kind != "smollm":
        backend.normalizer = normalizers.NFC()
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@functools.cache
def tokenizer_of(kind):
    if kind == "gpt2":
        return AutoTokenizer.from_pretrained("distilgpt2")
    if kind == "char":
        return train_tokenizer([TEXT], kind="char", lowercase=True)
    if kind == "python":
        return ByT5Tokenizer()
    if kind in FAST:
        return byte_level(kind)
    backend = Tokenizer(models.Unigram() if kind == "unigram" else models.BPE(unk_token="<unk>", fuse_unk=True))
    if kind == "sentencepiece":
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
    if kind == "unigram":
        backend.normalizer, backend.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
    if kind == "prefix":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    if kind == "digits":
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\p{N}{1,3}| ?\p{L}+|\s*\n+|\s+(?!\S)"), "isolated")
    shared = dict(vocab_size=200, special_tokens=["<unk>", "<a b>"], show_progress=False)
    backend.train_from_iterator(
        [*TEXT.split("\n"), *HARD],
        trainers.UnigramTrainer(unk_token="<unk>", **shared) if kind == "unigram" else trainers.BpeTrainer(**shared),
    )
    if kind == "sentencepiece":  # as Llama 2's: learned on words, and run on the text unsplit
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return PreTrainedTokenizerFast(tokenizer_object=backend, add_prefix_space=kind == "prefix")


encoder_of = functools.cache(lambda kind: Encoder(tokenizer_of(kind)))


@pytest.mark.parametrize("kind", ["gpt2", "char", "sentencepiece", "unigram", "prefix", "digits", "python"])
@given(hard_text)
def test_parts_give_the_ids_of_the_whole(monkeypatch, kind, text):
    monkeypatch.setattr(_encoder, "PART", 70)
    text, encoder = (text + "the cat 12 ") * (1 + 3000 // (len(text) + 11)) + TEXT[:900], encoder_of(kind)
    parts = list(encoder.parts([(text[:1500], False), (text[1500:], True)], "text"))
    assert len(parts) > 1 or kind == "python"
    assert (
        np.concatenate(encoder.encode(parts)).tolist()
        == tokenizer_of(kind)(text, add_special_tokens=False, verbose=False)["input_ids"]
    )


@pytest.mark.parametrize("kind", FAST)
@given(hard_text)
def test_tiktoken_gives_the_same_ids(kind, text):
    encoder = encoder_of(kind)
    for piece in (text, *(text[at : at + 8] for at in range(len(text)))):
        if encoder.tiktoken.takes(piece):
            assert encoder.tiktoken.encode(piece).tolist() == encoder.backend.encode(piece).ids


@pytest.mark.parametrize(
    "kind, text", [("smollm", "a\x04"), ("smollm", "\U00040000"), ("pythia", "e\u0301"), ("qwen", "<b>")]
)
def test_tiktoken_leaves_what_it_would_encode_differently(kind, text):
    assert encoder_of(kind).tiktoken.takes("é 12") and not encoder_of(kind).tiktoken.takes(text)


@pytest.mark.parametrize("kind", FAST)
def test_tiktoken_agrees_across_unicode(kind):
    encoder, taken = encoder_of(kind), 0
    for code in [
        *range(0x2100),
        *range(0x2100, 0xD800, 29),
        *range(0xE000, 0x33000, 29),
        *range(0x33000, sys.maxunicode, 9973),
    ]:
        text = "a{0}'s 1{0}  {0}\n'{0}e".format(chr(code))
        if encoder.tiktoken.takes(text):
            assert encoder.tiktoken.encode(text).tolist() == encoder.backend.encode(text).ids, hex(code)
            taken += 1
    assert taken > (14_000 if kind in ("gpt2", "smollm") else 11_000)


def test_tiktoken_is_only_for_tokenizers_that_it_matches(tok):
    assert fast_bpe(tok.backend_tokenizer) and not fast_bpe(tokenizer_of("prefix").backend_tokenizer)
    vocab = {symbol: i for i, symbol in enumerate([*pre_tokenizers.ByteLevel.alphabet(), "ab", "bc", "abc"])}
    tok.backend_tokenizer.model = models.BPE(vocab, [("a", "b"), ("b", "c"), ("a", "bc")])  # "abc" is never reached
    assert not fast_bpe(tok.backend_tokenizer)


@pytest.mark.parametrize("literal", [False, True])
def test_added_tokens_count_and_the_users_truncation_does_not(tok, literal):
    tok.add_tokens([AddedToken("<l>", lstrip=True), AddedToken("cat", single_word=True), "owl sang"])
    tok.add_special_tokens({"pad_token": "<pad>"})
    tok.split_special_tokens, text = literal, "a  <l> cat cats <pad> the owl sang" * 3
    wanted, encoder = tok(text, add_special_tokens=False)["input_ids"], Encoder(tok)
    for _ in range(2):
        tok(text, truncation=True, max_length=4)
        assert encoder.encode([Part(text, True)])[0].tolist() == wanted


def test_text_with_no_safe_place_is_whole_up_to_a_limit(monkeypatch):
    assert len(list(encoder_of("gpt2").parts([("a" * 90_000, True)], "text"))) == 1
    monkeypatch.setattr(_encoder, "MAX_UNCUT", 50_000)
    with pytest.raises(ValueError, match="big.txt.*50,000"):
        list(encoder_of("gpt2").parts([("a" * 90_000, True)], "big.txt"))
