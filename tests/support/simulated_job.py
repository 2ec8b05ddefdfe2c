"""The product's paths on the simulated accelerator. It prints, as JSON, what test_devices.py checks."""

import json
import traceback

import torch
from fastai.callback.core import Callback
from helpers import LINES, TEXT, Fail, Gradients, config, loaders
from simulated import DEVICE, waits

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
    "The first gradient's distance from the CPU's, and the waits in the second step."
    gradients, counts = [], []
    for device, changes in [("cpu", {"precision": "fp32"}), (DEVICE, {})]:
        learn, seen = make(device, **options | changes), Gradients()
        count = Callback(before_batch=lambda cb: counts.append(len(waits)) if cb.training else None)
        learn.add_cb(Callback(before_fit=lambda cb: setattr(cb.current_fit, "grouping", "alternating")))
        with learn.no_bar(), learn.no_logging():
            learn.fit_steps(3, cbs=[seen, count])
        gradients.append(torch.cat([grad.cpu().flatten() for grad in seen.kept[0].values()]))
    return {
        "error": float((gradients[0] - gradients[1]).norm() / gradients[0].norm()),
        "waits": counts[-1] - counts[-2],
    }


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
    return {"error": abs(lm.evaluate(TEXT[:200]).loss - learn.evaluate(TEXT[:200]).loss), "waits": 0}


def frozen_in_half():
    "Whether a frozen weight is in fp32 there, in a fit or after `load_lm`."
    base = make("cpu", name="llama").save_pretrained("half", dtype="bf16")
    learn = causal_lm_learner(loaders(TOK, device=DEVICE), base, lora=2)
    with learn.no_bar(), learn.no_logging():
        learn.fit_steps(1)
    lm = load_lm(learn.save_pretrained("adapter", adapter_only=True), device=DEVICE)
    frozen = [p for model in (learn.lm.model, lm.model) for name, p in model.named_parameters() if "lora_" not in name]
    return {"error": sum((p.dtype, p.device.type) != (torch.bfloat16, "sim") for p in frozen), "waits": 0}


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
    "use": use,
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
