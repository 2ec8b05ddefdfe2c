import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from fastai.callback.core import Callback
from helpers import EOT, TEXT, config, learner, loaders, write
from tokenizers import ByteLevelBPETokenizer

from fastlm import causal_lm_learner, load_lm, train_tokenizer
from fastlm.tokens.tokenizers import load_tokenizer


@pytest.mark.parametrize("changes", [{}, {"pad_token": "[PAD]"}, {"unk_token": "[UNK]", "pad_token": "[PAD]"}])
def test_repairs_come_with_one_notice_and_last(gpt2_tok, changes, capsys):
    for role, token in changes.items():
        setattr(gpt2_tok, role, token)
    learner(loaders(gpt2_tok)).save_pretrained("out")
    assert capsys.readouterr().err.count("fastlm:") == 1
    again = hf.AutoTokenizer.from_pretrained("out")
    assert (len(again), again.pad_token_id, again.unk_token_id) == (50257, 50256, 50256)
    assert again(["a", "a b c"], padding=True)["input_ids"][0] == [64, 50256, 50256]


def test_added_tokens_leave_greedy_text_and_loss_alone():
    lm, sentence = load_lm("distilgpt2"), "The quick brown fox jumps over the lazy dog."
    text, loss = lm.generate("It was", 20, 0), lm.evaluate(sentence).loss
    lm.tokenizer.add_tokens(["<first>", "<second>"])
    assert lm.generate("It was", 20, 0) == text and lm.evaluate(sentence).loss == pytest.approx(loss, abs=0.01)
    assert lm.model.lm_head.weight is lm.model.transformer.wte.weight and len(lm.model.lm_head.weight) == 50259


def test_too_few_rows_are_refused_and_spare_ones_never_generated(dls):
    with pytest.raises(ValueError, match="299.*300"):
        causal_lm_learner(dls, hf.GPT2LMHeadModel(config(vocab_size=299)))
    learn = causal_lm_learner(dls, hf.GPT2LMHeadModel(config(vocab_size=3000)))
    seen = []
    learn.generate(
        "a",
        30,
        5.0,
        top_p=1,
        stopping_criteria=[lambda ids, *_, **__: seen.append(int(ids.max())) or torch.tensor([False])],
    )
    assert len(learn.lm.model.lm_head.weight) == 3000 and max(seen) < 300


def test_tokens_added_after_the_learner_never_reach_the_embedding(tok, dls):
    learn = learner(dls)
    tok.add_tokens(["cat dog"])
    learn.dls = loaders(tok)
    with pytest.raises(ValueError, match="301.*300"):
        learn.fit(1)


def test_what_is_not_a_causal_model_or_a_tokenizer_is_refused(dls):
    small = dict(vocab_size=300, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    hf.BertForMaskedLM(hf.BertConfig(**small)).save_pretrained("bert")
    hf.LlamaModel(hf.LlamaConfig(**small)).save_pretrained("headless")
    for model in (
        "bert",
        "headless",
        hf.T5Config(),
        hf.BertLMHeadModel(hf.BertConfig(**small)),
        hf.GPT2Model(config()),
    ):
        with pytest.raises(ValueError, match="not a causal"):
            causal_lm_learner(dls, model)
    with pytest.raises(ValueError, match="empty"):
        loaders(hf.PreTrainedTokenizerFast(tokenizer_object=ByteLevelBPETokenizer()._tokenizer, eos_token=EOT))
    with pytest.raises(ValueError, match="name the model"):
        causal_lm_learner(dls)


def test_code_in_a_checkpoint_is_not_run(dls):
    config_json = '{"model_type": "strange", "auto_map": {"AutoConfig": "evil.C", "AutoModelForCausalLM": "evil.M"}}'
    folder = write({"config.json": config_json, "evil.py": f"open({str(Path('ran').absolute())!r}, 'w')"})
    with pytest.raises(ValueError, match="trust_remote_code"):
        causal_lm_learner(dls, folder)
    assert not Path("ran").exists()


def test_seq_len_past_the_context(tok):
    with pytest.raises(ValueError, match="65.*64"):
        learner(loaders(tok, seq_len=65))
    learn = learner(loaders(tok, seq_len=None))
    assert learn.dls.one_batch()[0].shape[1] == 64 == learn.dls.valid.new().seq_len


def test_trained_tokenizers_round_trip_and_reload():
    odd = "Olá 中文 🙂\t\n  a , b ."
    for kind, source in [("bpe", write({"a.txt": TEXT})), ("char", [odd])]:
        train_tokenizer(source, kind=kind).save_pretrained(kind)
        tok = hf.AutoTokenizer.from_pretrained(kind)
        assert tok.decode(tok.encode(odd)) == odd and set(tok.all_special_tokens) <= set(tok.get_vocab())
    assert len(tok.encode(odd)) == len(odd)
    with pytest.raises(ValueError, match="100.*257"):
        train_tokenizer([TEXT], 100)
    assert train_tokenizer("corpus").get_vocab() == train_tokenizer(Path("corpus")).get_vocab()
    with pytest.raises(ValueError, match=r"b\.txt.*offset"):
        train_tokenizer(write({"b.txt": b"caf\xe9 au lait"}))


@pytest.mark.parametrize("layout", ["pair", "named", "json", "file"])
def test_bare_tokenizer_files_load_without_an_end_token(layout):
    bare = ByteLevelBPETokenizer()
    bare.train_from_iterator([TEXT], 280, show_progress=False)
    Path("tok").mkdir()
    bare.save("tok/tokenizer.json") if layout in ("json", "file") else bare.save_model(
        "tok", "mine" if layout == "named" else None
    )
    tok = load_tokenizer(Path("tok/tokenizer.json" if layout == "file" else "tok"))
    assert tok.encode("the cat é") == bare.encode("the cat é").ids and tok.eos_token_id == 280


@pytest.mark.parametrize("name", ["gpt2", "llama", "gru"])
def test_a_new_vocabulary_of_the_same_size_is_carried_over(tok, dls, name, capsys):
    old = learner(dls, name).lm
    old.save_pretrained("old")
    new = train_tokenizer(
        ["the gato sentou no tapete, e depois correu para a janela da casa grande"] * 3 + [TEXT[:99]], 300
    )
    assert len(new) == len(tok)
    moved = causal_lm_learner(loaders(new), "old").lm.model
    assert "carried over" in capsys.readouterr().err and "Ġgato" in new.get_vocab()
    for table in ("get_input_embeddings", "get_output_embeddings"):
        for text in ("a", " gato"):
            torch.testing.assert_close(
                getattr(moved, table)().weight[new.encode(text)].mean(0),
                getattr(old.model, table)().weight[tok.encode(text)].mean(0),
            )
    before = moved.get_input_embeddings().weight.clone()
    assert torch.equal(causal_lm_learner(loaders(new), moved).lm.model.get_input_embeddings().weight, before)
    characters = train_tokenizer([TEXT], kind="char")
    rows = causal_lm_learner(loaders(characters), "old").lm.model.get_input_embeddings().weight
    assert torch.equal(rows[characters.encode(" ")], old.model.get_input_embeddings().weight[tok.encode(" ")])


def test_a_folder_without_a_tokenizer_is_refused(dls):
    learner(dls).lm.model.save_pretrained("out")
    with pytest.raises(ValueError, match="tokenizer"):
        load_lm("out")
    shutil.rmtree("out")
    with pytest.raises(FileNotFoundError):
        load_lm(Path("out"))


def test_a_moved_model_is_fine_tuned_embeddings_first(dls):
    learn, seen = (
        causal_lm_learner(loaders(train_tokenizer([TEXT], kind="char")), learner(dls).save_pretrained("old")),
        [],
    )
    learn.fine_tune(
        1, cbs=Callback(before_fit=lambda cb: seen.append(sum(p.requires_grad for p in cb.model.parameters())))
    )
    assert seen == [2, 52] and learn.recorder.values[-1][1] < math.log(len(learn.lm.tokenizer)) - 0.1


def test_a_retrained_tokenizer_that_keeps_the_checkpoints_name_is_carried_over(dls, capsys):
    retrained = load_tokenizer(learner(dls).save_pretrained("base")).train_new_from_iterator(
        ["gato tapete janela"] * 3, 300
    )
    causal_lm_learner(loaders(retrained), "base")
    assert retrained.name_or_path == "base" and "carried over" in capsys.readouterr().err
