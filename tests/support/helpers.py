"""Tiny texts and models, and plain computations to compare with."""

import random
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import transformers as hf
from fastai.callback.core import Callback

from fastlm import CausalLMDataLoaders, GRUConfig, Objective, causal_lm_learner, gpt2_config

_random = random.Random(0)
WORDS = "the a cat dog owl sat ran sang on under near mat tree house and but then it was late when".split()
LINES = [" ".join(_random.choices(WORDS, k=_random.randint(1, 12))) + "." for _ in range(70)]
TEXT = "\n".join(LINES)
HARD = [
    *WORDS,
    *" " * 12,
    "\n",
    "\n\n",
    "  ",
    "\t",
    "'s",
    "'LL",
    "'ſ",
    "\r\n",
    "1234567",
    "é",
    "e\u0301",
    "日本語",
    "。",
    "🙂",
    "👩‍👩‍👧",
    "\u00a0",
    "\u2028",
    "\x85",
    "\x1c",
    "\u180e",
    "\U00011f04",
    "\U0001e5d0",
    "²",
    "...",
    "<a b>",
    "<|unused|>",
]
EOT = "<|endoftext|>"
ARCHITECTURES = ["gpt2", "llama", "neox", "gru"]
needs_gpu = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU and FASTLM_TEST_GPU=1"),
]


def config(name="gpt2", **overrides):
    shape = dict(
        hidden_size=16, intermediate_size=32, num_hidden_layers=4, num_attention_heads=2, max_position_embeddings=64
    )
    if name == "gpt2":
        return gpt2_config(**dict(n_embd=16, n_head=2, n_positions=64) | overrides)
    if name == "gru":
        return GRUConfig(d_model=16, **overrides)
    if name == "llama":
        return hf.LlamaConfig(num_key_value_heads=1, **shape | overrides)
    if name == "gemma2":
        return hf.Gemma2Config(num_key_value_heads=1, head_dim=8, attn_logit_softcapping=None, **shape | overrides)
    if name == "mistral":
        return hf.MistralConfig(num_key_value_heads=1, sliding_window=4, **shape | overrides)
    if name == "mixtral":
        return hf.MixtralConfig(num_key_value_heads=1, num_local_experts=4, **shape | overrides)
    if name == "qwen2_moe":
        sizes = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8, shared_expert_intermediate_size=8)
        return hf.Qwen2MoeConfig(num_key_value_heads=1, **sizes, **shape | overrides)
    if name == "phi":
        return hf.PhiConfig(**shape | overrides)
    if name == "mamba":
        return hf.MambaConfig(**dict(hidden_size=16, state_size=4, num_hidden_layers=2) | overrides)
    if name == "opt":
        return hf.OPTConfig(ffn_dim=32, word_embed_proj_dim=8, dropout=0.0, **shape | overrides)
    if name == "bloom":
        return hf.BloomConfig(hidden_size=16, n_layer=2, n_head=2)
    return hf.GPTNeoXConfig(**shape | overrides)


def loaders(tok, **options):
    return CausalLMDataLoaders.from_texts(LINES[:60], tok, LINES[60:], **dict(bs=4, seq_len=32, seed=0) | options)


def learner(dls, name="gpt2", settings=None, **options):
    "In fp32 on any device, so that it can be compared closely."
    torch.manual_seed(0)
    return causal_lm_learner(dls, config(name, **settings or {}), **{"precision": "fp32"} | options)


def tokens(dl):
    return dl.dataset.stream.read(0, len(dl.dataset.stream)).tolist()


def texts(dl):
    return dl.tokenizer.decode(tokens(dl)).split(EOT)[:-1]


def weights(learn):
    return {name: p.detach().clone() for name, p in learn.lm.model.named_parameters()}


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def plain_loss(model, batches):
    "Mean cross-entropy and accuracy over scored tokens, from transformers' own logits."
    pairs = [(model(input_ids=x).logits[y != -100], y[y != -100]) for x, y in batches]
    logits, y = map(torch.cat, zip(*pairs))
    return torch.nn.functional.cross_entropy(logits, y), (logits.argmax(1) == y).float().mean()


@dataclass
class SimPO(Objective):
    beta: float = 2.0
    gamma: float = 0.5
    metrics = ("accuracy",)

    def losses(self, batch):
        mean = batch.logprobs.sum(-1) / batch.mask.sum(-1)
        margin = self.beta * (mean[:, 0] - mean[:, 1]) - self.gamma
        return {"loss": -torch.nn.functional.logsigmoid(margin), "accuracy": margin > 0}


class Gradients(Callback):
    "Keeps the gradients of each step."

    def before_fit(self):
        self.kept = []

    def before_step(self):
        self.kept.append({name: p.grad.clone() for name, p in self.lm.model.named_parameters() if p.grad is not None})


class Fail(Callback):
    def __init__(self, at, error=RuntimeError("crash")):  # noqa: B008
        self.at, self.error, self.n_seen = at, error, 0

    def before_batch(self):
        self.n_seen += self.training
        if self.n_seen > self.at:
            raise self.error


def write(files, root="corpus"):
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(root)


def python(*args, **options):
    done = subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, timeout=240, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done
