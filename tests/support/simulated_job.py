"""The product's paths on the simulated accelerator. It prints, as JSON, what test_devices.py checks."""

import json
import traceback
from unittest.mock import patch

import torch
from fastai.callback.core import Callback
from fastai.callback.tracker import EarlyStoppingCallback
from helpers import LINES, TEXT, Fail, Gradients, config, loaders
from peft import LoraConfig
from simulated import DEVICE, counts
from transformers import Qwen3Config

from fastlm import CausalLMDataLoaders, CheckpointCallback, causal_lm_learner, load_lm, train_tokenizer
from fastlm.runtime.devices import CAPABILITIES, Capabilities

torch.__future__.set_swap_module_params_on_conversion(True)
CAPABILITIES["sim"] = Capabilities(pins_memory=False)
TOK = train_tokenizer([TEXT], 300)
RECORDS = [{"prompt": line[:9], "completion": "the cat", "chosen": "the cat", "rejected": "a dog"} for line in LINES]


def make(device, kind="text", name="gpt2", precision="fp32", **options):
    if kind in ("text", "lines"):
        dls = loaders(TOK, device=device, by_line=kind == "lines")
    else:
        dls = getattr(CausalLMDataLoaders, f"from_{kind}")(RECORDS, TOK, bs=4, seed=0, device=device)
    torch.manual_seed(0)
    learn = causal_lm_learner(dls, config(name, num_hidden_layers=1), precision=precision, **options)
    return learn.to_fp16(init_scale=256.0) if precision == "fp16" else learn


def fit(**options):
    "The first gradient's distance from the CPU's, and the counts of the second step."
    gradients, so_far = [], []
    for device, changes in [("cpu", {"precision": "fp32"}), (DEVICE, {})]:
        learn, seen = make(device, **options | changes), Gradients()
        count = Callback(before_batch=lambda cb: so_far.append(counts.copy()) if cb.training else None)
        learn.add_cb(Callback(before_fit=lambda cb: setattr(cb.current_fit, "grouping", "alternating")))
        with learn.no_bar(), learn.no_logging():
            learn.fit_steps(3, cbs=[seen, count])
        gradients.append(torch.cat([grad.cpu().flatten() for grad in seen.kept[0].values()]))
    error = float((gradients[0] - gradients[1]).norm() / gradients[0].norm())
    return {"error": error} | (so_far[-1] - so_far[-2])


def beside_a_plain_pass():
    "The operations of a whole step on conversations, and those of transformers' own forward and backward pass."
    dls, so_far = CausalLMDataLoaders.from_chats(RECORDS, TOK, bs=4, seed=0, device=DEVICE), []
    shape = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 8, "num_hidden_layers": 7}
    model = Qwen3Config(num_attention_heads=4, num_key_value_heads=2, tie_word_embeddings=True, **shape)
    learn = causal_lm_learner(dls, model, precision="bf16")
    with learn.no_bar(), learn.no_logging():
        learn.fit_steps(3, cbs=Callback(before_batch=lambda cb: so_far.append(counts["operations"])))
    x, y = dls.one_batch()
    before = counts["operations"]
    with torch.autocast("sim", torch.bfloat16):
        loss = learn.lm.model(input_ids=x, labels=y, use_cache=False).loss
    loss.backward()
    return {"ours": so_far[2] - so_far[1], "plain": counts["operations"] - before}


def sent_to_host(free_bytes):
    "The bytes that leave the device in a whole `fine_tune()`, over those of the weights, and its validations."
    learn = causal_lm_learner(loaders(TOK, device=DEVICE), make("cpu").save_pretrained("to-tune"), precision="fp32")
    before = counts["bytes to host"]
    with learn.no_bar(), learn.no_logging(), patch("fastlm.train.weights_copy.free_memory", return_value=free_bytes):
        learn.fine_tune(base_lr=1e-2, valid_every=4, cbs=EarlyStoppingCallback(min_delta=9, patience=2))
    n_bytes = sum(p.nbytes for p in learn.model.parameters())
    return {"copies": (counts["bytes to host"] - before) / n_bytes, "validations": len(learn.recorder.rows)}


def with_replay():
    "The counts of a step on conversations, with adapters and replay."
    learn, so_far = make("cpu", "chats", "llama"), []
    dls = CausalLMDataLoaders.from_chats(RECORDS, TOK, bs=4, seed=0, device=DEVICE)
    learn = causal_lm_learner(dls, learn.save_pretrained("chat"), precision="fp32", lora=2, replay=True)
    with learn.no_bar(), learn.no_logging():
        learn.fit_steps(3, cbs=Callback(before_batch=lambda cb: so_far.append(counts.copy()) if cb.training else None))
    return so_far[-1] - so_far[-2]


def token(n_rows):
    "The counts of one more token for all rows, sampled with a repetition penalty."
    lm, used = make(DEVICE, name="llama").lm, []
    for n_tokens in (1, 4, 5):  # the first call probes the model
        before = counts.copy()
        lm.generate(LINES[:1] * n_rows, n_tokens, repetition_penalty=1.2, eos_token_id=[])
        used.append(counts - before)
    return used[-1] - used[-2]


def use():
    "Resume, save, generate and review there; the distance of the saved model's loss from the learner's."
    base = make("cpu").save_pretrained("base")
    for cbs in ([Fail(3)], []):
        learn = causal_lm_learner(loaders(TOK, device=DEVICE), base, precision="fp32", lora=2)
        with learn.no_bar(), learn.no_logging():
            try:
                learn.fit_steps(4, cbs=[CheckpointCallback("run", 2), *cbs])
            except RuntimeError as error:
                assert "crash" in str(error), traceback.format_exc()
    lm = load_lm(learn.save_pretrained("out"), device="cpu")
    assert learn.generate("the", 5, 0) == lm.generate("the", 5, 0)
    assert learn.review(max_tokens=64).before and learn.top_losses(1)
    return {"error": abs(lm.evaluate(TEXT[:200]).loss - learn.evaluate(TEXT[:200]).loss)}


def frozen_in_half():
    "Whether a frozen weight is in fp32 there, in a fit or after `load_lm`."
    base = make("cpu", name="llama").save_pretrained("half", dtype="bf16")
    learn = causal_lm_learner(loaders(TOK, device=DEVICE), base, lora=2)
    with learn.no_bar(), learn.no_logging():
        learn.fit_steps(1)
    frozen = [(p.dtype, p.device.type) for name, p in learn.lm.model.named_parameters() if "lora_" not in name]
    learn.lm.model.cpu()  # safetensors cannot read a simulated tensor
    lm = load_lm(learn.save_pretrained("adapter", adapter_only=True), device=DEVICE)
    frozen += [(p.dtype, p.device.type) for name, p in lm.model.named_parameters() if "lora_" not in name]
    return {"error": sum(each != (torch.bfloat16, "sim") for each in frozen)}


def formats_of_passes(name, **lora):
    "Whether any forward pass, in a fit or after it, is in another format than the learner's."
    base, seen = make("cpu", name=name).save_pretrained(f"half-{name}", dtype="bf16"), set()
    adapters = LoraConfig(r=2, target_modules="all-linear", **lora) if lora else None
    learn = causal_lm_learner(loaders(TOK, device=DEVICE), base, lora=adapters)
    mlp = next(module for name, module in learn.lm.model.named_modules() if name.endswith(".mlp"))
    mlp.register_forward_hook(lambda _, inputs, output: seen.add(output.dtype))
    n_wrong = 0
    for convert, dtype in [
        (learn.to_bf16, torch.bfloat16),
        (learn.to_fp16, torch.float16),
        (learn.to_fp32, torch.float32),
    ]:
        convert()
        seen.clear()
        with learn.no_bar(), learn.no_logging():
            learn.fit_steps(1)
        learn.generate("the", 2), list(learn.stream("the", 2)), learn.evaluate(TEXT[:99])
        n_wrong += seen != {dtype}
    return {"error": n_wrong}


def on_a_t4(**options):
    CAPABILITIES["sim"] = Capabilities(("fp16",), pins_memory=False, grouped_keys=False, dropout_without_grad=False)
    return fit(**options)


CASES = {
    "fp32": lambda: fit(accum_steps=2),
    "fp16": lambda: fit(precision="fp16"),
    "bf16": lambda: fit(precision="bf16", name="llama"),
    "lines": lambda: fit(kind="lines"),
    "lora": lambda: fit(lora=2),
    "chats": lambda: fit(kind="chats"),
    "preferences": lambda: fit(kind="preferences"),
    "operations": beside_a_plain_pass,
    "roomy": lambda: sent_to_host(1 << 40),
    "tight": lambda: sent_to_host(0),
    "replay": with_replay,
    "token": lambda: token(2),
    "token of many rows": lambda: token(12),
    "use": use,
    "full": lambda: formats_of_passes("llama"),
    "own head": lambda: formats_of_passes("llama", modules_to_save=["lm_head"]),
    "biases": lambda: formats_of_passes("neox", bias="all"),
    "frozen": frozen_in_half,
    "t4": lambda: on_a_t4(name="llama"),
}

if __name__ == "__main__":
    results = {}
    for name, case in CASES.items():
        try:
            results[name] = case()
        except Exception:
            results[name] = traceback.format_exc()[-1800:]
    print(json.dumps(results))
