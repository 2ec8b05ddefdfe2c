"""The fused head on each of its roads. The GPU's road is plain torch, so a CPU can walk it too."""

import copy

import pytest
import torch
from helpers import Gradients, learner, loaders, needs_gpu, plain_loss
from torch.nn.functional import cross_entropy, linear
from torch.profiler import ProfilerActivity, profile

from fastlm.kernels.attention import ATTENTION
from fastlm.kernels.loss import gpu_logit_grads, head_loss, head_scores, logit_scores
from fastlm.kernels.switching import faster_kernels
from fastlm.lm.network import Forward


@pytest.fixture(params=["cpu", "gpu road on the cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    if request.param == "gpu road on the cpu":
        monkeypatch.setattr("fastlm.kernels.loss._on_cpu", lambda _: False)
    return "cuda" if request.param == "cuda" else "cpu"


def problem(device, n=40, size=301, bias=True):
    head = [torch.randn(n, 16), 0.5 * torch.randn(size, 16), torch.randn(size) if bias else None]
    targets = torch.randint(size, (n,)).where(torch.arange(n) % 7 != 3, -100)
    return [t if t is None else t.to(device).requires_grad_() for t in head], targets.to(device)


def with_gradients(loss, inputs):
    return [loss.double(), *(g.double() for g in torch.autograd.grad(loss, [t for t in inputs if t is not None]))]


def exact(inputs, targets):
    return with_gradients(cross_entropy(linear(*(t if t is None else t.double() for t in inputs)), targets), inputs)


def errors(found, wanted):
    return torch.stack([(a - b).norm() / b.norm() for a, b in zip(found, wanted)]).detach().cpu()


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("size", [301, 320])
@pytest.mark.parametrize("dtype, most", [(torch.float32, 1e-5), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)])
def test_loss_and_gradients(device, bias, size, dtype, most):
    inputs, targets = problem(device, size=size, bias=bias)
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        loss = head_loss(*inputs, targets, torch.tensor(256.0, device=device))
    assert errors(with_gradients(loss, inputs), exact(inputs, targets)).max() < most


def test_a_real_vocabulary(device):
    inputs, targets = problem(device, n=3001 if device == "cuda" else 701, size=50257)
    assert errors(with_gradients(head_loss(*inputs, targets), inputs), exact(inputs, targets)).max() < 1e-4


@pytest.mark.parametrize("spread", [10, 30, 300, 1e12])
def test_a_hopeless_target_keeps_its_true_loss_and_gradients(device, spread):
    inputs, targets = problem(device)
    inputs[2].data *= spread
    targets[0] = inputs[2].argmax()
    wanted = exact(inputs, targets)
    assert wanted[0] > spread and errors(with_gradients(head_loss(*inputs, targets), inputs), wanted).max() < 1e-5


def test_bf16_is_not_blunted_by_logits_near_minus_100(device):
    (hidden, weight, _), targets = problem(device, n=400)
    hidden.data[:, 0], weight.data[:, 0] = 50, -2
    wanted = -cross_entropy(linear(hidden, weight), targets, reduction="none")
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        ours, plain = head_scores(hidden, weight, None, targets)[0], logit_scores(linear(hidden, weight), targets)[0]
    assert (ours - wanted).abs().mean() < 0.02 and (plain - wanted).abs().mean() > 0.08


@pytest.mark.parametrize("k", [0, 3, 1000])
def test_scores(device, k):
    inputs, targets = problem(device)
    with torch.no_grad():
        logits = linear(*inputs)
        targets[:5] = logits[:5].argmax(1)
        kept, best = logits.clone(), logits.log_softmax(1).topk(min(k, 301))
        wanted = [-cross_entropy(logits, targets, reduction="none"), logits.argmax(1) == targets, best.values]
        for scores in (head_scores(*inputs, targets, k), logit_scores(logits, targets, k)):
            logprobs, is_right, ids, top = scores
            torch.testing.assert_close([logprobs, is_right, top], wanted)
            if device == "cpu":  # on a GPU, tokens that tie within rounding may come in either order
                torch.testing.assert_close(ids, best.indices)
            torch.testing.assert_close(kept.log_softmax(1).gather(1, ids), best.values)
    assert torch.equal(logits, kept)


def test_of_tied_logits_the_first_is_the_guess(device):
    logits, targets = torch.tensor([[1.0, 3, 3]] * 4, device=device), torch.tensor([0, 1, 2, -100], device=device)
    assert logit_scores(logits, targets)[1].tolist() == [False, True, False, False]


def test_a_fit_on_the_cpu_takes_the_short_cuts(tok):
    learn = learner(loaders(tok, bs=16, device="cpu"), settings={"n_embd": 64, "n_layer": 1, "resid_pdrop": 0.1})
    with profile(activities=[ProfilerActivity.CPU]) as profiled:
        learn.fit_steps(1)
    events = profiled.events()
    assert {"aten::gelu", "_Dropout", "_HeadLoss"} <= {event.name for event in events}
    assert not {"aten::tanh", "aten::bernoulli_"} & {event.name for event in events}


@pytest.mark.parametrize("options", [{}, {"grad_checkpoint": True}, {"accum_steps": 2}])
def test_a_hook_on_a_tied_embedding_counts(tok, options):
    dls = loaders(tok, bs=32, seq_len=64, device="cpu")
    learn, seen = learner(dls, settings={"n_embd": 64, "n_layer": 1}, **options), Gradients()
    learn.lm.model.get_input_embeddings().register_forward_hook(lambda _, ids, rows: 3 * rows)
    model = copy.deepcopy(learn.lm.model)
    plain_loss(model, dls.train)[0].backward()
    learn.fit_steps(1, cbs=seen)
    torch.testing.assert_close(seen.kept[0], {name: p.grad for name, p in model.named_parameters()})


def test_the_compiled_gradient_equals_the_plain_one():
    logits, targets, factors = torch.randn(5, 64), torch.randint(64, (5, 1)), torch.rand(5, 1)
    compiled = torch.compile(gpu_logit_grads, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(logits.clone(), targets, factors), gpu_logit_grads(logits, targets, factors))


@pytest.mark.parametrize("name", ["gpt2", "llama", "neox"])
def test_the_gpus_path_reads_no_value_back(tok, name, monkeypatch):
    monkeypatch.setattr("fastlm.kernels.loss._on_cpu", lambda _: False)
    learn = learner(loaders(tok, device="cpu"), name)
    batch = learn.dls.one_batch()
    with faster_kernels(learn.lm.model), profile(activities=[ProfilerActivity.CPU]) as profiled:
        prediction = Forward(learn.model).predict(*batch, with_logits=False)
        head_loss(prediction.hidden, prediction.head.weight, None, batch[1]).backward()
    called = {event.name for event in profiled.events()}
    assert "aten::mm" in called and not called & {"aten::item", "aten::nonzero"}


@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_the_attention_that_a_gpu_compiles_is_one_graph(tok, name):
    learn = learner(loaders(tok, device="cpu"), name)
    ids = learn.dls.one_batch()[0]
    plain = learn.model(ids)
    learn.lm.model.set_attn_implementation(ATTENTION)
    torch.testing.assert_close(Forward(learn.model, compile={"backend": "eager", "fullgraph": True}).logits(ids), plain)
