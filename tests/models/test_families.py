"""Today's model families, as tiny checkpoints laid out as they are published: in bf16, and with their towers."""

import copy
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers as hf
from fastai.losses import CrossEntropyLossFlat
from helpers import LINES, TEXT, Gradients, config, learner, loaders, plain_loss

from fastlm import CausalLMDataLoaders, causal_lm_learner, load_lm
from fastlm.models.placing import import_bitsandbytes
from fastlm.runtime.devices import CAPABILITIES, capabilities
from fastlm.runtime.messages import FastlmWarning
from fastlm.train.parts import needs_logits
from tests.tokens.test_chats import CHATML, FAQ, chats

SIZES = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1)
TEXT_MODEL = SIZES | dict(vocab_size=320, head_dim=16, pad_token_id=None, bos_token_id=0, eos_token_id=0)
VISION = dict(
    hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=28, patch_size=14
)
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
PER_LAYER = dict(vocab_size_per_layer_input=320, hidden_size_per_layer_input=8, num_kv_shared_layers=0)
LINEAR = dict(linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=2)
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], **LINEAR},
    "gemma2": MIXED | {"final_logit_softcapping": 0.2},
    "gemma3_text": MIXED,
    "gemma3": {"text_config": MIXED, "vision_config": VISION, "mm_tokens_per_image": 4},
    "gemma3n_text": MIXED | PER_LAYER | dict(laurel_rank=4, activation_sparsity_pattern=[0.0, 0.0]),
    "gemma4": {
        "text_config": MIXED | PER_LAYER | {"global_head_dim": 16, "pad_token_id": 0, "final_logit_softcapping": 0.2},
        "vision_config": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1},
        "audio_config": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16},
    },
    "mistral3": {"text_config": {"model_type": "ministral3"}, "vision_config": VISION | {"model_type": "pixtral"}},
    "phi3": {},
    "smollm3": {},
    "granite": {"logits_scaling": 4.0},
    "olmo2": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


def published(name, tok):
    settings = copy.deepcopy(FAMILIES[name])
    is_wrapper = "text_config" in settings
    settings = settings | {"text_config": TEXT_MODEL | settings["text_config"]} if is_wrapper else TEXT_MODEL | settings
    auto = hf.AutoModelForImageTextToText if is_wrapper else hf.AutoModelForCausalLM
    auto.from_config(hf.AutoConfig.for_model(name, **settings), dtype=torch.bfloat16).save_pretrained("base")
    tok.save_pretrained("base")
    if is_wrapper:
        Path("base/preprocessor_config.json").write_text("{}")
    return auto


@pytest.mark.filterwarnings("ignore:The experts")
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_from_loading_to_reloading(tok, name):
    auto = published(name, tok)
    text = CausalLMDataLoaders.from_texts(LINES[:9], tok, valid_pct=0, seq_len=32)
    for dls in (text, chats(FAQ[:6], tok)):
        learn, seen = causal_lm_learner(dls, "base"), Gradients()
        plain = auto.from_pretrained("base", dtype=torch.float32)
        plain_loss(plain, dls.train)[0].backward()
        learn.fit(1, cbs=seen)
        expected = {name: p.grad for name, p in plain.named_parameters() if p.grad is not None}
        torch.testing.assert_close(seen.kept[0], expected, atol=1e-4, rtol=1e-3)
        assert not needs_logits(learn)
    for options in ({}, {"quantize": "4bit"}):
        learn = causal_lm_learner(dls, "base", lora=2, **options)
        learn.fit(1, 1e-2)
        assert not any("lora_" in name for name, _ in learn.lm.model.named_parameters() if "tower" in name)
        loss = learn.evaluate(TEXT[:99]).loss
        for adapter_only in (False, True):
            lm = load_lm(learn.save_pretrained(f"out-{adapter_only}", adapter_only))
            assert lm.evaluate(TEXT[:99]).loss == pytest.approx(loss, abs=1e-3)
    assert lm.chat("a", max_new_tokens=3, temperature=0) == learn.chat("a", max_new_tokens=3, temperature=0)
    assert Path("out-False/preprocessor_config.json").exists() == ("text_config" in FAMILIES[name])
    assert type(auto.from_pretrained("out-False")) is type(plain)


def test_a_convolution_does_not_run_across_rows_in_half_precision(tok):
    published("lfm2", tok)
    from fastlm.lm.network import Network

    assert not Network(load_lm("base", dtype="bf16").model).unpads()


def test_a_cap_on_attention_is_applied(tok):
    published("gemma2", tok)
    hf.AutoConfig.from_pretrained("base", attn_logit_softcapping=1e-3, query_pre_attn_scalar=1).save_pretrained("base")
    capped, ids = hf.AutoModelForCausalLM.from_pretrained("base", attn_implementation="eager").float(), torch.arange(9)
    torch.testing.assert_close(load_lm("base").model(ids[None]).logits, capped(ids[None]).logits, atol=1e-4, rtol=0)


def test_a_saved_config_names_no_layers_that_were_dropped(tok):
    published("qwen3_5_text", tok)
    path = Path("base/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"mtp_num_hidden_layers": 1}))
    assert (
        json.loads((load_lm("base").save_pretrained("out") / "config.json").read_text())["mtp_num_hidden_layers"] == 0
    )


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_an_added_token_leaves_the_fast_paths_on_under_lora(tok, name):
    published(name, tok)
    tok.add_tokens(["<sig>"])
    dls = chats([{"question": line, "answer": "it <sig>"} for line in LINES[:4]], tok)
    gradients = []
    for options, state in [({}, "on"), ({"loss_func": CrossEntropyLossFlat()}, "off")]:
        torch.manual_seed(0)
        learn, seen = causal_lm_learner(dls, "base", lora=2, **options), Gradients()
        assert f"loss without the logits: {state}" in learn.summary()
        assert f"rows without padding: {state}" in learn.summary()
        learn.fit(1, cbs=seen)
        gradients.append(seen.kept[0])
    assert any("trainable_tokens" in key and gradient.any() for key, gradient in gradients[0].items())
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_the_frozen_start_has_the_first_rows_of_added_tokens(tok):
    published("llama", tok)
    tok.add_tokens(["<sig>"])
    learn = causal_lm_learner(chats([{"question": "a", "answer": "<sig>"}] * 2, tok), "base", lora=2)
    before = learn.evaluate(["a <sig>"]).loss
    learn.fit_steps(4, 0.1)
    with learn.lasting.start.of(learn.lm) as start:
        assert start.evaluate(["a <sig>"]).loss == pytest.approx(before, abs=1e-5)
    assert abs(learn.evaluate(["a <sig>"]).loss - before) > 0.1


def test_the_base_is_opened_again_as_it_was_the_first_time(tok):
    published("llama", tok)
    Path("outer").mkdir()
    shutil.move("base", "outer/inner")
    learn = causal_lm_learner(loaders(tok), "outer", model_kwargs={"subfolder": "inner"})
    before = learn.validate()[0]
    learn.fit(1)
    assert learn.review(max_tokens=None).before.loss == pytest.approx(before, abs=1e-4)


def test_experts_that_stay_whole_are_named(tok):
    published("qwen3_moe", tok)
    with pytest.warns(FastlmWarning, match=r"The experts, \d+% of this model"):
        causal_lm_learner(loaders(tok), "base", lora=2, quantize="4bit")


def test_a_checkpoint_that_was_published_in_four_bits_saves_as_a_plain_folder(tok, monkeypatch):
    monkeypatch.setattr(import_bitsandbytes().nn.modules, "has_avx512bf16", lambda: True, False)  # so it repacks
    published("llama", tok)
    small = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    hf.AutoModelForCausalLM.from_pretrained("base", quantization_config=small, device_map="cpu").save_pretrained(
        "small"
    )
    tok.save_pretrained("small")
    learn = causal_lm_learner(loaders(tok), "small", lora=2)
    learn.fit_steps(2)
    assert "quantization_config" not in json.loads((learn.save_pretrained("out") / "config.json").read_text())
    assert load_lm("out").evaluate(TEXT[:99]).loss == pytest.approx(learn.evaluate(TEXT[:99]).loss, abs=0.01)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_where_files_are_not_mapped_a_base_is_rounded_as_it_is_read(tok, name, monkeypatch):
    sizes = {"n_embd": 64} if name == "gpt2" else {"hidden_size": 64, "intermediate_size": 64}
    base = learner(loaders(tok), name, sizes | {"initializer_range": 0.2}).save_pretrained("base")
    mapped = load_lm(base, quantize="4bit", device="cpu").evaluate(TEXT[:99]).loss
    monkeypatch.setitem(CAPABILITIES, "cpu", replace(capabilities(torch.device("cpu")), maps_files=False))
    monkeypatch.setattr("fastlm.models.placing.to_4bit", lambda *_: pytest.fail("it was read whole first"))
    learn = causal_lm_learner(loaders(tok, device="cpu"), base, lora=2, quantize="4bit")
    assert learn.evaluate(TEXT[:99]).loss == pytest.approx(mapped, abs=0.01)
    learn.fit_steps(2, 1e-2)
    saved = load_lm(learn.save_pretrained("out"))
    assert saved.evaluate(TEXT[:99]).loss == pytest.approx(learn.evaluate(TEXT[:99]).loss, abs=0.01)


def test_lora_learns_an_end_of_turn_that_was_one_of_many_reserved_rows(tok):
    tok.add_tokens(["<|im_start|>", "<|im_end|>", *(f"<|reserved{i}|>" for i in range(8))], special_tokens=True)
    learn = learner(loaders(tok), "llama", {"hidden_size": 32, "initializer_range": 0.3})
    learn.fit(3)
    for table in (learn.lm.model.get_input_embeddings(), learn.lm.model.lm_head):
        table.weight.data[-10:] = table.weight.data[-1].clone()
    learn = causal_lm_learner(
        chats([{"question": "a", "answer": "the cat"}], tok, chat_template=CHATML),
        learn.save_pretrained("base"),
        lora=4,
    )
    learn.fit_steps(60, 2e-2)
    assert learn.answer(["a"]) == ["the cat"]


def test_a_weights_file_that_was_changed_in_the_middle_is_moved_aside(tok):
    lm = learner(loaders(tok), settings={"n_embd": 512, "n_layer": 3}).lm
    weights = lm.save_pretrained("out") / "model.safetensors"
    assert weights.stat().st_size > 36e6
    with open(weights, "r+b") as file:
        file.seek(18_000_000)
        file.write(b"edit")
    assert (lm.save_pretrained("out") / "earlier/model.safetensors").exists()


def test_a_weight_beyond_the_range_of_a_gguf_is_refused(tok):
    lm = causal_lm_learner(loaders(tok), config()).lm
    lm.model.lm_head.weight.data[0, 0] = 1e6
    with pytest.raises(ValueError, match="beyond the range"):
        lm.save_gguf("a.gguf", "f16")
    assert not Path("a.gguf").exists()
