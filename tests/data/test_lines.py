"""Lines are batched by length, and a token must count the same in a line of any length."""

import pytest
import torch
from fastai.optimizer import SGD
from helpers import Gradients, learner, loaders, plain_loss

from fastlm import CausalLMDataLoaders, train_tokenizer


def two_lengths(n_short, n_long):
    lines = ["a"] * n_short + ["bcdefghijklmnopqrstuvwxyz"] * n_long
    return CausalLMDataLoaders.from_texts(lines, train_tokenizer(lines, kind="char"), lines, by_line=True, seed=0)


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"bs": 7}, {"seq_len": 5}])
def test_the_steps_of_an_epoch_average_to_the_gradient_of_the_corpus(tok, options):
    learn, seen = learner(loaders(tok, by_line=True, **options), opt_func=SGD), Gradients()
    learn.fit(1, 0.0, cbs=seen)
    plain_loss(model := learn.lm.model, learn.dls.train)[0].backward()
    mean = {name: torch.stack([step[name] for step in seen.kept]).mean(0) for name in seen.kept[0]}
    torch.testing.assert_close(mean, {name: p.grad for name, p in model.named_parameters()})


@pytest.mark.parametrize("n_short, n_long", [(400, 400), (640, 160)])
def test_short_lines_are_learned_at_their_true_rate(n_short, n_long):
    learn = learner(dls := two_lengths(n_short, n_long), "gru", {"n_layers": 1})
    learn.fit_steps(300, 3e-2)
    start = torch.tensor([[dls.tokenizer.eos_token_id]], device=dls.device)
    chances = learn.lm.model(start).logits[0, 0].softmax(-1)
    assert chances[dls.tokenizer.encode("a")[0]].item() == pytest.approx(n_short / (n_short + n_long), abs=0.05)


def test_the_clipping_limit_grows_as_the_root_of_a_steps_tokens():
    def flat():
        return torch.nn.utils.parameters_to_vector(learn.lm.model.parameters()).detach()

    learn, sizes = learner(two_lengths(8, 8), "gru", opt_func=SGD, grad_clip=0.01), {}
    for _ in range(12):
        before, width = flat(), learn.dls.one_batch()[1].shape[1]
        learn.fit_steps(1, 1.0, wd=0.0)
        sizes[width] = (flat() - before).norm().item() / learn.recorder.lrs[0]
    assert sizes == pytest.approx({2: 0.01 * (2 / 14) ** 0.5, 26: 0.01 * (26 / 14) ** 0.5}, rel=0.02)


def test_the_training_loss_is_a_mean_over_tokens():
    learn = learner(two_lengths(400, 400), "gru")
    learn.lm.model.lm_head.bias.data[learn.dls.tokenizer.eos_token_id] = 10  # so short lines are much the easier
    learn.fit(1, 0.0)
    assert learn.final_record[0] == pytest.approx(learn.final_record[1], rel=0.02)
