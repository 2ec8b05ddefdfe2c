import math
import sys
import threading
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers as hf
from helpers import ARCHITECTURES, EOT, LINES, TEXT, learner, loaders, same, weights, write

from fastlm import causal_lm_learner, load_lm, train_tokenizer
from fastlm.kernels.onednn import onednn_linear
from fastlm.runtime.devices import CAPABILITIES, capabilities


def lively(name="gpt2", **settings):
    "A model of one id a character whose greedy text is varied, and which never picks a special token."
    learn = learner(loaders(train_tokenizer([TEXT], kind="char"), seq_len=16), name, settings)
    for p in learn.model.parameters():
        p.data.normal_(0, 0.6)
    learn.lm.model.generation_config.suppress_tokens = [0, 1]
    return learn.lm


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_batch_gives_the_greedy_text_of_single_prompts(name):
    lm, prompts = lively(name, **{"resid_pdrop": 0.5} if name == "gpt2" else {}), ["a", "the cat sat on", ""]
    ids = torch.tensor([lm.tokenizer.encode("a")])
    for _ in range(12):
        ids = torch.cat([ids, lm.model.eval()(ids).logits[:, -1:, 2:].argmax(-1) + 2], 1)
    lm.model.train()
    assert lm.generate("a", 12, 0) == lm.tokenizer.decode(ids[0])
    for options in ({}, {"repetition_penalty": 1.5}):
        assert lm.generate(prompts, 90, 0, **options) == [lm.generate(prompt, 90, 0, **options) for prompt in prompts]
    assert lm.model.training and lm.tokenizer.padding_side == "right"
    assert len(lm.generate(prompts, 5, 0, num_beams=3, n=2)) == 6


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize("prompts", ["the cat", ["the cat", "a", "the dog sat"]])
def test_our_products_change_nothing_and_serve_only_where_torchs_are_slow(name, prompts, monkeypatch):
    lm = lively(name, hidden_size=520, num_hidden_layers=1)  # narrower layers are left to torch
    lm.model.cpu()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    texts, losses = [], []
    for quick in (True, False):
        cpu = replace(capabilities(torch.device("cpu")), fast_fp32_matmul=quick)
        monkeypatch.setitem(CAPABILITIES, "cpu", cpu)
        with patch("fastlm.kernels.layers.onednn_linear", wraps=onednn_linear) as ours:
            texts.append(lm.generate(prompts, 8, 0))
            losses.append(lm.evaluate([TEXT[:200]]).loss)
        assert ours.called != quick
    assert texts[0] == texts[1]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_the_window_slides(capsys):
    lm = lively(n_positions=16)
    assert len(lm.generate(TEXT[:10], 40, include_prompt=False)) == 40 and "prompt has" not in capsys.readouterr().err
    assert lm.generate(TEXT[:30], 5)[:-5] == TEXT[:30] and "30 tokens" in capsys.readouterr().err


def test_a_seed_repeats_and_leaves_the_global_generator_alone():
    lm = lively()
    state = torch.get_rng_state()
    assert (
        lm.generate("a", 20, n=3, seed=1)
        == (texts := lm.generate("a", 20, n=3, seed=1))
        != lm.generate("a", 20, n=3, seed=2)
    )
    assert len(set(texts)) == 3 and torch.equal(state, torch.get_rng_state())


def test_eos_ends_the_text_without_a_marker():
    lm = lively()
    eager = {
        "suppress_tokens": [1],
        "logits_processor": [lambda _, scores: scores + 99 * (torch.arange(scores.shape[1]) == 0)],
    }
    assert lm.generate("the", 9, 0, **eager) == "the" and len(lm.generate("the", 9, 0, min_new_tokens=4, **eager)) == 7
    steps = []
    lm.generate(
        "the",
        9,
        0,
        eos_token_id=None,
        stopping_criteria=[lambda *_, **__: steps.append(1) or torch.tensor([False])],
        **eager,
    )
    assert len(steps) == 9


def test_stop_strings_and_streaming():
    lm = lively()
    whole = lm.generate("a", 80, 2.0, seed=0, include_prompt=False)
    stop = whole[20:23]
    assert (
        lm.generate("a", 80, 2.0, seed=0, stop=[stop, "zz"])
        == "a" + whole[: whole.index(stop)]
        == "".join(lm.stream("a", 80, 2.0, seed=0, stop=stop))
    )
    lm.model.train()
    pieces = [
        (piece, lm.model.training, torch.rand(1)) for piece in lm.stream("a", 80, 2.0, seed=0, include_prompt=False)
    ]
    assert [piece for piece, *_ in pieces] == list(whole) and all(training for _, training, _ in pieces)
    threads, abandoned = threading.active_count(), lm.stream("", 80)
    next(abandoned), abandoned.close()
    assert threading.active_count() == threads
    with pytest.raises(ValueError, match="nonsense"):
        list(lm.stream("a", nonsense=1))


def test_a_stream_never_shows_half_a_character(dls):
    lm = learner(dls).lm
    wanted = iter(lm.tokenizer.encode("é🙂x"))
    force = [lambda _, scores: scores + 99 * (torch.arange(300) == next(wanted))]
    assert list(lm.stream("", 7, 0, logits_processor=force)) == ["é", "🙂", "x"]


def test_predict():
    assert len(learner(loaders(train_tokenizer([TEXT], kind="char"))).predict("the", 25, min_p=0.001)) == 28


@pytest.mark.parametrize(("seq_len", "stride"), [(16, None), (16, 5), (7, 1), (64, 64)])
def test_evaluate_scores_each_token_once(seq_len, stride):
    lm, text = lively(), TEXT[:49]
    ids, step, nats = torch.tensor(lm.tokenizer.encode(text)), stride or seq_len, 0.0
    for t in range(1, len(ids)):
        start = max(0, -(-(t - seq_len) // step)) * step
        nats -= lm.model.eval()(ids[None, start:t]).logits[0, -1].log_softmax(0)[ids[t]].item()
    for source in (text, write({"a.txt": text}) / "a.txt"):
        result = lm.evaluate(source, seq_len, stride)
        assert (result.n_tokens, result.loss, result.bits_per_byte) == pytest.approx(
            (48, nats / 48, nats / math.log(2) / 49), rel=1e-5
        )


def test_evaluate_on_documents_equals_validation(tok):
    for by_line in (False, True):
        learn = learner(loaders(tok, by_line=by_line))
        result = learn.lm.evaluate(LINES[60:], 32, by_line=by_line)
        assert [result.loss, result.accuracy, result.perplexity] == pytest.approx(list(learn.validate()), rel=1e-5)
    assert learn.lm.evaluate(f"a{EOT}b{EOT}").n_tokens == 3
    for source, options, message in [
        ("a", {}, "at least 2"),
        (TEXT, {"stride": 99}, "skip"),
        (TEXT, {"seq_len": 99}, "99.*64"),
    ]:
        with pytest.raises(ValueError, match=message):
            learn.lm.evaluate(source, **options)


def test_score(dls, monkeypatch):
    lm, text = learner(dls).lm, 'the <script>"x"</script> \x1b[2J 🙂'
    score, long, empty = lm.score([text, TEXT, ""])
    ids = torch.tensor([[0, *lm.tokenizer.encode(text)]])
    assert score.logprobs == pytest.approx(
        lm.model.eval()(ids).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])[:, 0].tolist(), abs=1e-5
    )
    assert (
        "".join(score.tokens) == text
        and score.tokens[-4:] == ["", "", "", "🙂"]
        and score.total == pytest.approx(sum(score.logprobs))
    )
    assert len(long.logprobs) == len(long.tokens) > 64 and empty.total == 0
    assert "<script" not in score._repr_html_() and "\x1b" not in score._repr_html_() + repr(score)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[38;5" in repr(score) and "\x1b[2J" not in repr(score)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_saved_folder_is_plain_and_private(dls, name, tmp_path):
    learn = causal_lm_learner(loaders(base := learner(dls, name).save_pretrained(tmp_path / "base")), base)
    learn.fit(1)
    folder = learn.save_pretrained("out")
    assert same(weights(learn), dict(hf.AutoModelForCausalLM.from_pretrained(folder).named_parameters()))
    assert load_lm(folder).generate("the", 9, 0) == learn.generate("the", 9, 0)
    assert f"{learn.final_record[-1]:.6g}" in (folder / "README.md").read_text()
    assert not [file.name for file in folder.iterdir() if str(tmp_path).encode() in file.read_bytes()]


def test_saving_never_fails_silently_or_loses_a_readme(dls):
    learn, folder = learner(dls), write({"README.md": "mine", "pytorch_model.bin": "stale", "file": ""})
    with pytest.raises(NotADirectoryError):
        learn.save_pretrained(folder / "file")
    learn.save_pretrained(folder)
    assert (folder / "README.md").read_text() == "mine" and not (folder / "pytorch_model.bin").exists()


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_lora(tok, dls, name):
    base = learner(dls, name).save_pretrained(Path("base").absolute())
    tok.add_tokens(["<new>"])
    learn = causal_lm_learner(loaders(tok), base, lora=2, grad_checkpoint=True)
    before = weights(learn)
    learn.fine_tune(1, 1e-2)
    assert (
        all(
            torch.equal(p, before[key]) != ("lora_" in key or "tokens_delta" in key)
            for key, p in weights(learn).items()
        )
        and len(learn.opt.param_lists) == 4
    )
    loss = learn.lm.evaluate(TEXT).loss
    for adapter_only in (False, True):
        folder = learn.save_pretrained(f"out-{adapter_only}", adapter_only)
        assert (folder / "model.safetensors").exists() != adapter_only and load_lm(folder).evaluate(
            TEXT
        ).loss == pytest.approx(loss, abs=1e-5)
    for each in (learn, causal_lm_learner(learn.dls, folder)):
        each.fit(1, 1e-2)
        assert each.lm.evaluate(TEXT).loss < loss


def test_a_missing_extra_names_the_install_command(dls, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ImportError, match="pip install peft"):
        learner(dls, lora=2)


@pytest.mark.parametrize("options", [{}, {"top_k": 20}, {"min_p": 0.5}, {"repetition_penalty": 1.5}, {"num_beams": 2}])
def test_sampling_draws_what_transformers_draws(dls, options):
    lm, options = (
        learner(dls, settings={"initializer_range": 0.5}).lm,
        {"temperature": 0.7, "top_p": 0.6, "top_k": 0} | options,
    )
    prompt = lm.tokenizer("the cat", return_tensors="pt").to(lm.model.device)
    torch.manual_seed(1)
    ids = lm.model.eval().generate(**prompt, do_sample=True, max_new_tokens=30, min_new_tokens=30, **options)
    assert lm.generate("the cat", 30, seed=1, min_new_tokens=30, **options) == lm.tokenizer.decode(ids[0])
