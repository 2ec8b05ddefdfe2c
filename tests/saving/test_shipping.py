"""GGUF against the real llama.cpp, the Hub against a local mock, and checkpoints as models."""

import base64
import json
import os
import re
import shutil
import socket
import subprocess
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from helpers import LINES, TEXT, config, learner, loaders
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from fastlm import CausalLM, CausalLMDataLoaders, CheckpointCallback, causal_lm_learner, load_lm, train_tokenizer
from tests.text.test_records import template_named
from tests.tokens.test_chats import TEMPLATES

SERVER = shutil.which("llama-server") or shutil.which("llama-server", path=Path(__file__).parents[2] / ".llama-env/bin")
needs_llama = pytest.mark.skipif(not SERVER, reason="needs llama.cpp, which `make test` fetches if micromamba is there")
AWKWARD = "It's  São\t1234567 日本 🙂\n\n  the cat's <sig> END  "


@contextmanager
def served(path, *more_flags):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def ask(route, **body):
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode())
        return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60))

    flags = f"--host 127.0.0.1 --port {port} -t 1 -np 1 --jinja -ctk f32 -ctv f32 -fa off --no-warmup".split()
    with (
        open("server.log", "w") as log,
        subprocess.Popen([SERVER, "-m", path, *flags, *more_flags], stdout=log, stderr=log) as server,
    ):
        try:
            for _ in range(600):
                assert server.poll() is None, Path("server.log").read_text(errors="replace")[-2000:]
                with suppress(OSError):
                    ask("tokenize", content="a")
                    break
                time.sleep(0.05)
            yield ask
        finally:
            server.kill()


def tokenizer_of(kind):
    tok = train_tokenizer([TEXT, AWKWARD * 9], 400)
    backend, bytes_only = tok.backend_tokenizer, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pattern = hf.models.qwen2.tokenization_qwen2.PRETOKENIZE_REGEX
    if kind == "smollm":
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), backend.pre_tokenizer])
    if kind in ("qwen", "llama3"):
        pattern = pattern.replace(r"|\p{N}|", r"|\p{N}{1,3}|") if kind == "llama3" else pattern
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), bytes_only])
        backend.model.ignore_merges = kind == "llama3"
    if kind == "sentencepiece":
        merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("a", "t"), ("▁", "▁")]
        tokens = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *"▁theac", *map("".join, merges)]
        backend = Tokenizer(
            models.BPE({token: i for i, token in enumerate(tokens)}, merges, unk_token="<unk>", byte_fallback=True)
        )
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        backend.decoder = decoders.ByteFallback()
        return hf.PreTrainedTokenizerFast(
            tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
        )
    tok.add_tokens(["<sig>"])
    return tok


SHAPE = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4, initializer_range=0.1)
LLAMA3 = dict(
    rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=16
)
GEMMA = SHAPE | dict(
    num_key_value_heads=2, head_dim=32, query_pre_attn_scalar=32, sliding_window=16, max_position_embeddings=256
)
MODELS = {
    "gpt2": lambda: config(n_embd=64, n_layer=2, n_positions=256, initializer_range=0.1),
    "neox": lambda: hf.GPTNeoXConfig(max_position_embeddings=256, **SHAPE),
    "smollm": lambda: hf.LlamaConfig(num_key_value_heads=2, tie_word_embeddings=True, **SHAPE),
    "llama3": lambda: hf.LlamaConfig(num_key_value_heads=2, rope_scaling=LLAMA3 | {"rope_theta": 1e4}, **SHAPE),
    "sentencepiece": lambda: hf.MistralConfig(num_key_value_heads=2, sliding_window=256, **SHAPE),
    "qwen": lambda: hf.Qwen2Config(num_key_value_heads=2, max_position_embeddings=256, **SHAPE),
    "qwen3": lambda: hf.Qwen3Config(num_key_value_heads=2, head_dim=32, max_position_embeddings=256, **SHAPE),
    "gemma2": lambda: hf.Gemma2Config(final_logit_softcapping=3.0, **GEMMA),
    "gemma3": lambda: hf.Gemma3TextConfig(**GEMMA | {"num_hidden_layers": 6}),
    "phi3": lambda: hf.Phi3Config(num_key_value_heads=2, pad_token_id=None, **SHAPE),
    "smollm3": lambda: hf.SmolLM3Config(
        num_key_value_heads=2, max_position_embeddings=256, **SHAPE | {"num_hidden_layers": 4}
    ),
}
TOKENIZERS = {"qwen3": "qwen", "smollm3": "llama3"} | dict.fromkeys(["gemma2", "gemma3", "phi3"], "sentencepiece")


@needs_llama
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_the_same_ids_greedy_text_and_loss(name):
    tok = tokenizer_of(TOKENIZERS.get(name, name))
    learn = causal_lm_learner(loaders(tok), MODELS[name](), lora=2 if name in ("gpt2", "smollm") else None)
    learn.fit(2, 1e-2)
    model, prompt = learn.lm.model.eval(), tok.encode(TEXT[:60], add_special_tokens=False)
    for dtype in ("f32", "q8_0"):
        with served(learn.save_gguf(f"{dtype}.gguf", dtype)) as ask:
            assert ask("tokenize", content=AWKWARD)["tokens"] == tok.encode(AWKWARD, add_special_tokens=False)
            steps = ask("completion", prompt=prompt, n_predict=24, temperature=0, n_probs=1, return_tokens=True)
        ids = torch.tensor([prompt + steps["tokens"]])
        logprobs = model(ids).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        ours = logprobs.gather(1, ids[0, len(prompt) :, None])[:, 0].tolist()
        theirs = {step["id"]: step["logprob"] for step in reversed(steps["completion_probabilities"])}
        ours = dict(zip(reversed(steps["tokens"]), reversed(ours)))
        assert np.mean(list(theirs.values())) == pytest.approx(np.mean([ours[i] for i in theirs]), rel=0.01)
        assert dtype != "f32" or logprobs.argmax(1).tolist() == steps["tokens"]
    torch.testing.assert_close(load_lm("f32.gguf").model(ids).logits, model(ids).logits, atol=1e-4, rtol=1e-4)


@needs_llama
@pytest.mark.parametrize("dtype", ["q4_0", "q4_k_m"])
def test_four_bit_files_give_llama_cpp_and_load_lm_the_same_token(tok, dtype, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(SERVER).parent), prepend=os.pathsep)
    learn = learner(loaders(tok), "llama", {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1})
    learn.fit(2)
    path, prompt = learn.save_gguf("small.gguf", dtype), tok.encode(TEXT[:60])
    with served(path) as ask:
        (step,) = ask("completion", prompt=prompt, n_predict=1, temperature=0, n_probs=1)["completion_probabilities"]
    ours = load_lm(path).model(torch.tensor([prompt])).logits[0, -1].log_softmax(0)
    assert ours[step["id"]].item() == pytest.approx(step["logprob"], abs=0.03)
    assert path.stat().st_size < 0.7 * learn.save_gguf("large.gguf").stat().st_size


@needs_llama
def test_llama_cpp_asks_with_the_ids_of_training():
    tok = tokenizer_of("sentencepiece")
    tok.backend_tokenizer.normalizer = None
    tok.backend_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    template = (
        "{{ bos_token }}{{ mood }}{% for m in messages %}{{ m.role + '\\n' + m.content + eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}{{ 'assistant\\n<think>' }}{% endif %}"
    )
    options = {"chat_template": template, "template_kwargs": {"mood": "the"}, "system": "a", "valid_pct": 0}
    dls = CausalLMDataLoaders.from_chats([{"question": "the cat", "answer": "at"}], tok, **options)
    x, y = dls.train_ds[0]
    with served(causal_lm_learner(dls, MODELS["sentencepiece"]()).save_gguf("chat.gguf")) as ask:
        text = ask("apply-template", messages=[{"role": "user", "content": "the cat"}])["prompt"]
        assert (
            ask("tokenize", content=text, add_special=True)["tokens"] == x[: int((y != -100).nonzero()[0]) + 1].tolist()
        )


THINKING = (
    "{{ date_string or '' }}{% for m in messages %}<|turn|>{{ m.role + '\\n' + m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% if enable_thinking %}<think>\n{% endif %}{% endif %}"
)


@needs_llama
@pytest.mark.parametrize("name", MODELS)
def test_llama_server_has_the_prompt_the_ids_and_the_text_of_training(name):
    tok = tokenizer_of(TOKENIZERS.get(name, name))
    if TOKENIZERS.get(name, name) == "sentencepiece":
        tok.backend_tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    if name.startswith("gemma"):  # no space is put first, and indents are added tokens
        tok.backend_tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tok.add_tokens([AddedToken("▁▁", normalized=False)])
    markers = ["<|turn|>", "<|end|>", "<|endoftext|>"]
    tok.add_tokens([AddedToken(each, rstrip=name == "phi3", normalized=False) for each in markers], special_tokens=True)
    tok.add_tokens([AddedToken("<think>", normalized=False)])
    question, answer = "the cat\n    sat", "if a:\n    the  cat"
    options = {"chat_template": THINKING, "template_kwargs": {"enable_thinking": False}, "valid_pct": 0}
    dls = CausalLMDataLoaders.from_chats([{"question": question, "answer": answer}], tok, **options)
    x, y = dls.train_ds[0]
    n_prompt = int((y != -100).nonzero()[0]) + 1
    with served(causal_lm_learner(dls, MODELS[name]()).save_gguf("better-than-phi3.gguf")) as ask:
        text = ask("apply-template", messages=[{"role": "user", "content": question}])["prompt"]
        assert ask("tokenize", content=text, add_special=True)["tokens"] == x[:n_prompt].tolist()
        assert ask("detokenize", tokens=x[n_prompt:].tolist())["content"] == answer


def test_a_files_name_changes_nothing_in_it(dls):
    learn = learner(dls)
    assert learn.save_gguf("a.gguf").read_bytes() == learn.save_gguf("phi3.gguf").read_bytes()


def test_a_modelfile_spells_out_what_ollama_would_drop(tok):
    dls = CausalLMDataLoaders.from_chats([{"question": "a", "answer": "b"}], tok, system="a\u00a0b\u200cc", valid_pct=0)
    learner(dls, settings={"n_positions": 128}).save_gguf("a.gguf")
    assert r"a\U000000a0b\U0000200cc" in Path("Modelfile").read_text(encoding="utf-8")


@needs_llama
def test_a_tuned_chat_model_answers_and_stops_in_llama_server(tok):
    source = [{"question": "cat", "answer": "it sat"}, {"question": "dog", "answer": "it ran on"}]
    learn = learner(
        CausalLMDataLoaders.from_chats(source, tok, source, system="a"),
        settings={"n_layer": 1, "n_embd": 32, "n_positions": 256},
    )
    learn.fit_steps(100, 2e-2)
    with served(learn.save_gguf("chat.gguf")) as ask:
        (choice,) = ask("v1/chat/completions", messages=[{"role": "user", "content": "dog"}], temperature=0)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("it ran on", "stop")


@needs_llama
def test_llama_server_at_its_defaults_gives_the_graded_answers(tok):
    source = [{"question": line[:9], "answer": ["it sat", "a dog", "on"][i % 3]} for i, line in enumerate(LINES[:21])]
    learn = learner(
        CausalLMDataLoaders.from_labels(source, tok, source), settings={"n_layer": 1, "n_embd": 32, "n_positions": 256}
    )
    learn.lm.model.generation_config.repetition_penalty = 1.5
    learn.fit_steps(60, 1e-2)
    graded = learn.grade(choices=False).table
    assert graded.confidence.prod() < 1e-3  # so sampling would show
    with served(learn.save_gguf("labels.gguf", "f32")) as ask:
        for row in graded.itertuples():
            messages = [{"role": "user", "content": row.prompt}]
            (free,) = ask("v1/chat/completions", messages=messages)["choices"]
            (held,) = ask("v1/chat/completions", messages=messages, grammar=Path("labels.gbnf").read_text())["choices"]
            assert free["message"]["content"] == row.answer
            assert held["message"]["content"] in ("it sat", "a dog", "on")


ODD_LABELS = ['a "b" | [c]', "back\\slash", "two\nlines", "São 日本 🙂", "# root ::= x", "a"]


@needs_llama
@pytest.mark.parametrize(
    "cells, expected, options",
    [
        (ODD_LABELS, set(ODD_LABELS), {}),
        ([f"class {n}" for n in range(1000)], {f"class {n}" for n in range(1000)}, {}),
        ([["b", "a"], []], {"", "a", "b", "a, b"}, {}),
        (["b;a"], {"a", "b", "a;b"}, {"label_delim": ";"}),
        (["ham", "spam"], {"ham", "spam"}, {"chat_template": "qwen3"}),
        (["ham", "spam"], {"ham", "spam"}, {"chat_template": "qwen3", "template_kwargs": {"enable_thinking": False}}),
    ],
    ids=["odd", "a thousand", "several or none", "several", "after an empty thought", "with no thinking"],
)
def test_with_its_grammar_llama_server_gives_only_the_labels(tok, cells, expected, options):
    rows = [{"text": f"text {i}", "label": cell} for i, cell in enumerate(cells)]
    if "chat_template" in options:
        if not TEMPLATES:
            pytest.skip("needs the templates in TRL's wheel")
        options = options | {"chat_template": template_named(options["chat_template"])}
        tok.add_tokens(["<|im_start|>"], special_tokens=True)
        tok.add_tokens([AddedToken(tag, normalized=False) for tag in ("<think>", "</think>")])
    learn = learner(CausalLMDataLoaders.from_labels(rows, tok, valid_pct=0, **options), settings={"n_positions": 256})
    learn.fit_steps(1)  # so that it would write anything
    with served(learn.save_gguf("labels.gguf", "f32"), "--grammar-file", "labels.gbnf") as ask:
        request = {"messages": [{"role": "user", "content": "the cat"}], "max_tokens": 99}
        sampled = ({"temperature": 9, "top_k": 0, "top_p": 1, "min_p": 0, "seed": seed} for seed in range(60))
        choices = [ask("v1/chat/completions", **request, **each)["choices"][0] for each in [{}, *sampled]]
    answers = {choice["message"]["content"] for choice in choices}
    assert {choice["finish_reason"] for choice in choices} == {"stop"}
    assert answers <= expected
    assert len(answers) >= min(len(expected), 4)


def test_a_grammar_goes_with_its_model_and_one_that_was_edited_is_kept(tok, dls, capsys):
    labeller = learner(CausalLMDataLoaders.from_labels([{"text": "a", "label": "b"}], tok, valid_pct=0))
    labeller.fit_steps(1)
    labeller.save_gguf("out/a.gguf")
    learner(dls).save_gguf("out/a.gguf")
    assert not Path("out/a.gbnf").exists()
    labeller.save_gguf("out/a.gguf")
    edited = Path("out/a.gbnf").read_text().replace('"b"', '"c"')
    Path("out/a.gbnf").write_text(edited)
    labeller.save_gguf("out/a.gguf")
    assert Path("out/a.gbnf").read_text() == edited
    assert 'answer ::= "b"' in Path("out/a-2.gbnf").read_text()
    assert capsys.readouterr().err.rstrip().endswith("a-2.gbnf")


def test_what_cannot_be_written_is_refused_first_and_a_modelfile_is_kept(dls):
    characters = loaders(train_tokenizer([TEXT], kind="char"))
    for learn, message in [(learner(dls, "bloom"), "bloom"), (learner(characters), "tokenizer")]:
        with pytest.raises(ValueError, match=f"{message}.*convert_hf_to_gguf"):
            learn.save_gguf("out/a.gguf")
    assert not Path("out").exists()
    learn = learner(dls)
    learn.save_gguf("out/a.gguf"), learn.save_gguf("out/a.gguf")
    assert sorted(os.listdir("out")) == ["Modelfile", "a.gguf"]
    assert "\nPARAMETER repeat_penalty 1\n" in Path("out/Modelfile").read_text()
    Path("out/Modelfile").write_text(mine := Path("out/Modelfile").read_text() + "PARAMETER temperature 0\n")
    learn.save_gguf("out/a.gguf")
    assert Path("out/Modelfile").read_text() == mine and Path("out/a.Modelfile").exists()
    assert json.loads((learn.save_pretrained("plain") / "config.json").read_text())["n_ctx"] == 64


@pytest.fixture
def hub(monkeypatch):
    "A mock of the Hub, which keeps what it is sent."
    state = {"commits": [], "created": [], "status": 200, "exists": False}

    class Handler(BaseHTTPRequestHandler):
        def reply(self, status, **body):
            data = json.dumps(body).encode()
            self.send_response(status), self.send_header("Content-Length", len(data)), self.end_headers()
            self.wfile.write(data)

        def do_GET(self):
            self.reply(200, id="me/model", private=False)

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if "repos/create" in self.path:
                state["created"].append(json.loads(body))
                self.reply(409 if state["exists"] else 200, url=f"{address}/me/model")
            elif "preupload" in self.path:
                files = [
                    {"path": file["path"], "uploadMode": "regular", "shouldIgnore": False}
                    for file in json.loads(body)["files"]
                ]
                self.reply(200, files=files)
            elif "commit" in self.path and state["status"] == 200:
                files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
                state["commits"].append({file["path"]: base64.b64decode(file["content"]) for file in files})
                self.reply(200, commitUrl=f"{address}/me/model/commit/1", commitOid="1")
            else:
                self.reply(state["status"] if "commit" in self.path else 200)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("HF_ENDPOINT", address), monkeypatch.setenv("HF_TOKEN", "hf_mock")
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", address)  # read from HF_ENDPOINT at import
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield state
        server.shutdown()


def test_a_push_is_one_private_commit_of_the_saved_folder(dls, hub, tmp_path, monkeypatch):
    learn = causal_lm_learner(dls, learner(dls).save_pretrained(tmp_path / "base"))
    learn.fit(1)
    assert learn.push_to_hub("me/model").endswith("commit/1")
    (files,), (created,) = hub["commits"], hub["created"]
    assert created.get("private") or created["visibility"] == "private"
    assert sorted(files) == sorted(os.listdir(learn.save_pretrained("out")))
    assert not any(str(tmp_path).encode() in data or LINES[0].encode() in data for data in files.values())
    assert b'model="me/model"' in files["README.md"]
    hub["status"] = 400
    with pytest.raises(OSError, match="Nothing was pushed"):
        learn.push_to_hub("me/model")
    hub["exists"] = True
    with pytest.raises(ValueError, match="is public"):
        learn.push_to_hub("me/model")
    monkeypatch.setattr("fastlm.saving.hub.get_token", lambda: None)
    with pytest.raises(ValueError, match="needs a token"):
        learn.push_to_hub("me/model")


@pytest.mark.parametrize("chat", [False, True])
def test_the_cards_snippet_runs(tok, chat, capsys):
    dls = CausalLMDataLoaders.from_chats([{"question": "a", "answer": "b"}] * 9, tok) if chat else loaders(tok)
    base = learner(dls).save_pretrained("base")
    (base / "README.md").write_text("---\nlicense: mit\n---\n")
    learn = causal_lm_learner(dls, base)
    learn.fit(1)
    card = (learn.save_pretrained("out") / "README.md").read_text(encoding="utf-8")
    exec(re.search("```python(.*?)```", card, re.DOTALL)[1], {})
    assert ("'assistant'" if chat else "Once upon a time") in capsys.readouterr().out
    assert "licence is mit" in card and f"{len(dls.train.dataset.stream):,} tokens" in card


def test_half_precision_halves_the_folder(dls):
    lm = CausalLM(config(n_embd=64), dls.tokenizer)
    full, half = (lm.save_pretrained(str(dtype), dtype=dtype) / "model.safetensors" for dtype in (None, "bf16"))
    assert half.stat().st_size == pytest.approx(full.stat().st_size / 2, rel=0.02)
    assert lm.model.dtype == torch.float32
    assert load_lm("bf16").evaluate(TEXT).loss == pytest.approx(lm.evaluate(TEXT).loss, abs=1e-2)


@pytest.mark.parametrize("name, options", [("gpt2", {}), ("gru", {}), ("llama", {"lora": 2})])
def test_a_checkpoint_opens_as_a_model(dls, name, options):
    learn = causal_lm_learner(dls, learner(dls, name).save_pretrained("base"), **options)
    learn.fit_steps(4, 1e-2, cbs=CheckpointCallback("run", 2))
    for path in ("run", max(Path("run").iterdir())):
        assert load_lm(path).evaluate(TEXT).loss == pytest.approx(learn.evaluate(TEXT).loss, abs=1e-6)
    with pytest.raises(ValueError, match="format 1.*resumes"):
        load_lm(Path(__file__).parents[1] / "fixtures" / "format-1/run")


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_4_bit_base_trains_and_saves_what_it_scored(dls, name):
    sizes = {"n_embd": 64} if name == "gpt2" else {"hidden_size": 64, "intermediate_size": 64}
    base = learner(dls, name, sizes | {"initializer_range": 0.2}).save_pretrained("base")
    with pytest.raises(ValueError, match="Add lora=8"):
        causal_lm_learner(dls, base, quantize="4bit")
    learn = causal_lm_learner(dls, base, lora=4, quantize="4bit")
    before = learn.validate()[0]
    learn.fit(2, 1e-2, cbs=CheckpointCallback("run"))
    learn.save("trained"), learn.load("trained")
    assert learn.validate()[0] < before - 0.1
    for folder in (learn.save_pretrained("merged"), learn.save_pretrained("adapter", adapter_only=True), "run"):
        assert load_lm(folder).evaluate(TEXT).loss == pytest.approx(learn.evaluate(TEXT).loss, abs=0.02)
    assert {p.dtype for p in hf.AutoModelForCausalLM.from_pretrained("merged").parameters()} == {torch.float32}


def test_weights_offloaded_to_disk(dls):
    learn = learner(dls, "llama")
    places = {"model": "disk", "lm_head": "cpu"}
    lm = load_lm(learn.save_pretrained("out"), device_map=places, offload_folder="offload")
    assert lm.generate("the", 5, 0) == learn.generate("the", 5, 0)
    assert lm.evaluate(TEXT).loss == pytest.approx(learn.evaluate(TEXT).loss, abs=1e-5)


@pytest.mark.parametrize("name", ["model.gguf", "review.html"])
def test_someone_elses_file_is_kept_and_our_own_is_replaced(dls, name):
    learn = learner(dls)
    save = learn.save_gguf if name == "model.gguf" else learn.review().save
    Path(name).write_text("mine")
    save(name)
    save(name)
    assert [path.read_text() for path in Path().glob("*-earlier*")] == ["mine"]
