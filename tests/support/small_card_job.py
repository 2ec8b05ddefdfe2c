"""Memory and platforms on the simulated accelerator. It prints, as JSON, what test_memory.py checks."""

import gc
import io
import json
import traceback
from contextlib import redirect_stderr

import torch
from fastai.callback.core import Callback
from helpers import TEXT, config, loaders
from safetensors.torch import load_file
from simulated import DEVICE, card
from transformers import LlamaForCausalLM

from fastlm import CausalLM, causal_lm_learner, load_lm, train_tokenizer
from fastlm.models.memory import Sizes
from fastlm.runtime.devices import CAPABILITIES, Capabilities, notice_idle_cards

torch.__future__.set_swap_module_params_on_conversion(True)
TOK = train_tokenizer([TEXT], 300)
MODEL = CausalLM(config("llama", num_hidden_layers=2, hidden_size=256, intermediate_size=1024), TOK)
N_WEIGHTS = MODEL.model.num_parameters()
MODEL.save_pretrained("bf16", dtype="bf16")
MODEL.save_pretrained("fp32")


def make(model="bf16", **options):
    return causal_lm_learner(loaders(TOK, device=DEVICE, bs=2, seq_len=8), model, **options)


def error_of(work):
    try:
        work()
    except (torch.OutOfMemoryError, ValueError) as error:
        return error


def left_on_card():
    "The share of the model's size in fp32 that the card holds."
    gc.collect()
    return card.memory_allocated() / (4 * N_WEIGHTS)


def refused_and_then_advised():
    card.total = 12 * N_WEIGHTS
    first = make(cbs=Callback(before_batch=lambda _: 1 / 0))
    error = error_of(first.fine_tune)
    left = left_on_card()
    second = make(lora=8)
    second.fit_steps(1)
    second.save_pretrained("merged")
    formats = {str(tensor.dtype) for tensor in load_file("merged/model.safetensors").values()}
    del second
    gc.collect()
    card.total = 3 * N_WEIGHTS
    return {
        "error": str(error),
        "left": left,
        "saved": [*formats],
        "opened": str(load_lm("merged", device=DEVICE).model.dtype),
    }


def advice_for_a_large_head():
    "Try full tuning, and then LoRA, on the smallest card for which LoRA is advised."
    shape = config("llama", num_hidden_layers=2, hidden_size=256, vocab_size=20_000, tie_word_embeddings=True)
    model = LlamaForCausalLM(shape)
    CausalLM(model, TOK).save_pretrained("large head", dtype="bf16")
    card.total = int(1.21 * Sizes.of(model).to_train(lora=8))
    advice = error_of(lambda: make("large head"))  # its weights fit in fp32, but not beside their rounded copies
    left = left_on_card()
    error = error_of(lambda: make("large head", lora=8).fit_steps(2))
    return {"advice": str(advice), "left": left, "error": str(error)}


def out_of_memory_in_a_step():
    def take_too_much(cb):
        if cb.training and cb.train_iter == 1:
            torch.empty(card.total, device=DEVICE)

    learn = make()
    card.total = 100 * N_WEIGHTS  # room for copies of the weights too
    error = error_of(lambda: learn.fine_tune(cbs=Callback(after_pred=take_too_much)))
    left = left_on_card()
    learn.fit_steps(1)
    return {"error": str(error), "left": left, "back": left_on_card()}


def weights_too_large():
    card.total = int(3.9 * N_WEIGHTS)
    errors = error_of(lambda: load_lm("fp32", device=DEVICE)), error_of(lambda: make("fp32"))
    left = left_on_card()
    return {
        "errors": [*map(str, errors)],
        "left": left,
        "opened": str(load_lm("fp32", device=DEVICE, dtype="bf16").model.dtype),
    }


def on_windows():
    def note(_):
        seen.update(share=card.share, cudnn=torch.backends.cuda.cudnn_sdp_enabled())

    CAPABILITIES["sim"], seen = Capabilities(pins_memory=False, spills=True), {}
    learn = make(lora=2)
    card.mem_get_info = lambda _=None: (card.total // 2 - card.memory_allocated(), card.total)  # the desktop has half
    try:
        learn.fit_steps(1, cbs=Callback(after_pred=note))
    finally:
        del card.mem_get_info
    return seen | {"share after": card.share, "cudnn after": torch.backends.cuda.cudnn_sdp_enabled()}


def without_an_index():
    CAPABILITIES["sim"] = Capabilities(pins_memory=False, spills=True)
    learn = causal_lm_learner(loaders(TOK, device=DEVICE.type, bs=2, seq_len=8), "bf16", lora=2)
    learn.fit_steps(1)
    return {"devices": [str(lm.model.device) for lm in (learn.lm, load_lm("bf16", device=DEVICE.type))]}


def on_apple():
    CAPABILITIES["sim"] = Capabilities(half_by_default=False, pins_memory=False, float64=False, guarded_step=False)
    learners = {precision: make(lora=2, precision=precision) for precision in ("auto", "bf16")}
    return {precision: str(learn.lm.model.get_input_embeddings().weight.dtype) for precision, learn in learners.items()}


def with_two_cards():
    card.n_cards = 2
    notice_idle_cards.cache_clear()
    with redirect_stderr(io.StringIO()) as said:
        make(lora=2), make(lora=2)
    return {"said": said.getvalue(), "error": str(error_of(lambda: make(model_kwargs={"device_map": "cpu"})))}


if __name__ == "__main__":
    results = {}
    for case in (
        refused_and_then_advised,
        advice_for_a_large_head,
        out_of_memory_in_a_step,
        weights_too_large,
        on_windows,
        without_an_index,
        on_apple,
        with_two_cards,
    ):
        CAPABILITIES["sim"], card.total = Capabilities(pins_memory=False), 1 << 40
        gc.collect()
        try:
            results[case.__name__] = case()
        except Exception:
            results[case.__name__] = {"crash": traceback.format_exc()[-2500:]}
    print(json.dumps(results))
