"""Attention, norms and linear layers give what the plain ones do, in fp32 and in bf16."""

import copy

import pytest
import torch
from fastai.callback.core import Callback
from fastai.learner import load_learner
from helpers import LINES, Gradients, learner, loaders, plain_loss
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

from fastlm import CausalLMDataLoaders
from fastlm.kernels.attention import attention
from fastlm.kernels.layers import cpu_linear, is_rms_norm
from fastlm.kernels.packing import pack

ROWS = st.lists(st.tuples(st.integers(0, 70), st.lists(st.integers(0, 1), min_size=1, max_size=90)), min_size=1)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(ROWS, st.booleans())
def test_attention_on_packed_rows_is_that_of_each_row(rows, in_bf16):
    rows = [torch.tensor([7] * n_shared + own) for n_shared, own in rows[:6]]
    lengths = torch.tensor([len(row) for row in rows])
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    is_real = torch.arange(ids.shape[1]) < lengths[:, None]
    with torch.autocast("cpu", torch.bfloat16, enabled=in_bf16):
        packing = pack(ids, lengths, ids.device).with_filler()
        inputs = [torch.randn(1, len(packing.to_flat), n_heads, 8, requires_grad=True) for n_heads in (4, 2, 2)]
        ours = packing.rows(attention(nn.Module(), *(each.transpose(1, 2) for each in inputs), packing)[0])
    q, k, v = (packing.rows(each).transpose(1, 2) for each in inputs)
    plain = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
    arriving = torch.randn_like(plain[is_real])
    found, wanted = ([out[is_real], *torch.autograd.grad(out[is_real], inputs, arriving)] for out in (ours, plain))
    for a, b in zip(found, wanted):
        assert (a - b).norm() <= (0.02 if in_bf16 else 1e-5) * (b.norm() + 1)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize("n_lines", [1, 30])  # packed rows that are short, and some that are long
def test_a_step_in_bf16_has_nearly_the_gradients_of_fp32(tok, name, n_lines):
    rows = [{"question": " ".join(LINES[i : i + n_lines * (i % 2)]), "answer": LINES[i]} for i in range(1, 9)]
    rows = [row | {"question": row["question"] or "hello"} for row in rows]
    dls = CausalLMDataLoaders.from_chats(rows, tok, valid_pct=0, seq_len=1024, device="cpu")
    assert (dls.one_batch()[0].shape[1] > 256) == (n_lines > 1)
    learn, seen = learner(dls, name, settings={"max_position_embeddings": 1024}).to_bf16(force=True), Gradients()
    model = copy.deepcopy(learn.lm.model)
    plain_loss(model, dls.train)[0].backward()
    learn.fit_steps(1, cbs=seen)
    wanted = torch.cat([p.grad.flatten() for p in model.parameters()])
    found = torch.cat([grad.flatten() for grad in seen.kept[0].values()])
    assert found.dtype == torch.float32
    assert 0 < (found - wanted).norm() < 0.03 * wanted.norm()


def test_a_linear_layer_keeps_no_rounded_weight():
    layer, kept = nn.Linear(8, 16), []
    with torch.autocast("cpu", torch.bfloat16), torch.autograd.graph.saved_tensors_hooks(kept.append, print):
        cpu_linear(layer, torch.randn(3, 8, requires_grad=True))
    assert [(tensor.numel(), tensor.dtype) for tensor in kept] == [(24, torch.bfloat16), (128, torch.float32)]


def test_only_a_plain_rms_norm_is_replaced():
    assert is_rms_norm(LlamaRMSNorm(8))
    others = GemmaRMSNorm, CohereLayerNorm, Qwen3NextRMSNormGated, nn.LayerNorm
    assert not any(is_rms_norm(kind(8)) for kind in others)


@pytest.mark.filterwarnings("ignore:load_learner")
def test_an_export_from_the_middle_of_a_fit_opens(tok):
    learn = learner(loaders(tok, device="cpu"), "llama")
    learn.fit_steps(1, cbs=Callback(after_train=lambda cb: export(cb.learn)))
    assert load_learner("export.pkl").generate("the", 5, 0) == learn.generate("the", 5, 0)


def export(learn):
    with learn.removed_cbs([cb for cb in learn.cbs if type(cb) is Callback]):
        learn.export()
