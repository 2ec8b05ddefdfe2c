"""A model that cannot fit is refused at once, and what trained on a card opens on it."""

import json
import os
import re
import sys
from pathlib import Path
from unittest.mock import Mock, call

import psutil
import pytest
import torch
import transformers as hf
from helpers import LINES, TEXT, Fail, learner, loaders, python, same, weights, write

from fastlm import CheckpointCallback, causal_lm_learner, load_lm
from fastlm.cli.main import main
from fastlm.models.memory import Sizes
from fastlm.models.placing import is_quantized
from fastlm.saving.states import read_state, write_state


@pytest.fixture(scope="module")
def on_a_small_card(tmp_path_factory):
    if torch.__version__ < "2.10":
        pytest.skip("needs torch's backend in Python")
    folder = tmp_path_factory.mktemp("card")
    env = {"USE_HUB_KERNELS": "NO", "FASTLM_CACHE": str(folder), "OMP_NUM_THREADS": "1"}
    done = python(Path(__file__).parents[1] / "support" / "small_card_job.py", cwd=folder, env=os.environ | env)
    return json.loads(done.stdout.splitlines()[-1])


def test_a_small_card(on_a_small_card):
    assert [result["crash"] for result in on_a_small_card.values() if "crash" in result] == []
    refused = on_a_small_card["refused_and_then_advised"]
    assert re.fullmatch(r"The weights, gradients and moments .* the GPU has room .* Pass lora=8, .*", refused["error"])
    assert refused["left"] < 0.01
    assert [*refused["saved"], refused["opened"]] == ["torch.bfloat16"] * 2

    advised = on_a_small_card["advice_for_a_large_head"]
    assert re.fullmatch(r"The model has no room to run\. Its weights need .* Pass lora=8, with .*", advised["advice"])
    assert advised["left"] < 0.01
    assert advised["error"] == "None"

    failed = on_a_small_card["out_of_memory_in_a_step"]
    assert "lora=8" in failed["error"]
    assert failed["left"] < 0.01
    assert failed["back"] >= 3  # the weights and two moments

    large = on_a_small_card["weights_too_large"]
    assert "Pass dtype='bf16', with which" in large["errors"][0]
    assert "Pass lora=8, with which" in large["errors"][1]
    assert (large["left"], large["opened"]) == (0, "torch.bfloat16")

    assert on_a_small_card["on_windows"] == {"share": 0.5, "cudnn": False, "share after": 1, "cudnn after": True}
    assert on_a_small_card["without_an_index"] == {"devices": ["sim:0"] * 2}
    assert on_a_small_card["on_apple"] == {"auto": "torch.float32", "bf16": "torch.bfloat16"}
    assert on_a_small_card["with_two_cards"]["said"].count("torchrun --nproc-per-node 2") == 1
    assert "device_map puts some of the model elsewhere" in on_a_small_card["with_two_cards"]["error"]


SHAPES = {  # the vocabulary, the width, the MLP's width, the layers, the heads, those for keys, and whether it is tied
    "Qwen 2.5 0.5B": (151_936, 896, 4864, 24, 14, 2, True),
    "Llama 3.2 1B": (128_256, 2048, 8192, 16, 32, 8, True),
    "Llama 3.2 3B": (128_256, 3072, 8192, 28, 24, 8, True),
    "Llama 3.1 8B": (128_256, 4096, 14336, 32, 32, 8, False),
}


@pytest.mark.parametrize("name", SHAPES)
def test_the_table_of_memory_in_the_docs_is_what_the_check_computes(name):
    *shape, is_tied = SHAPES[name]
    keys = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads".split()
    with torch.device("meta"):
        sizes = Sizes.of(hf.LlamaForCausalLM(hf.LlamaConfig(tie_word_embeddings=is_tied, **dict(zip(keys, shape)))))
    needs = sizes.to_train(), sizes.to_train(8), sizes.to_train(8, four_bits=True), sizes.to_hold(2)
    row = f"| {name} | {' | '.join(f'{n_bytes / 1e9:.1f}' for n_bytes in needs)} |"
    assert row in (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")


def test_the_check_of_a_fit_has_the_sum_of_the_table(dls, monkeypatch):
    learn = learner(dls, "llama")
    needed = Sizes.of(learn.lm.model).to_train()
    monkeypatch.setattr("fastlm.train.room.room_on", lambda *_: needed - 1)
    with pytest.raises(torch.OutOfMemoryError, match="weights, gradients and moments"):
        learn.fit_steps(1, cbs=Fail(0))
    learn.freeze()
    learn.fit_steps(1)
    learn.unfreeze()
    monkeypatch.setattr("fastlm.train.room.room_on", lambda *_: needed)
    learn.fit_steps(1)


@pytest.fixture
def tuned_in_four_bits(tok):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "initializer_range": 0.2, "num_hidden_layers": 2}
    base = learner(loaders(tok), "llama", sizes).save_pretrained("base", dtype="bf16")
    learn = causal_lm_learner(loaders(tok), base, lora=4, quantize="4bit")
    before = learn.evaluate(TEXT).loss
    learn.fit_steps(8, 1e-2)
    assert learn.evaluate(TEXT).loss < before - 0.2
    learn.save_pretrained("out")
    return learn.evaluate(TEXT).loss


def test_a_model_tuned_in_four_bits_is_saved_as_its_base_was_and_opens_in_four_bits(tuned_in_four_bits, capsys):
    assert hf.AutoModelForCausalLM.from_pretrained("out").dtype == torch.bfloat16
    assert load_lm("out").evaluate(TEXT).loss == pytest.approx(tuned_in_four_bits, abs=0.03)
    small = load_lm("out", quantize="4bit")
    assert is_quantized(small.model)
    assert small.evaluate(TEXT).loss == pytest.approx(tuned_in_four_bits, abs=1e-3)
    assert small.training.n_steps == 8
    write({"text.txt": TEXT}, ".")
    capsys.readouterr()
    assert main("evaluate out text.txt --quantize 4bit --json".split()) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(tuned_in_four_bits, abs=1e-3)


@pytest.mark.parametrize("quantize, large_blocks", [(None, call(-4, 0)), ("4bit", call(-3, 8 << 20))])
def test_a_fit_in_four_bits_gives_large_blocks_back_to_the_system(tok, monkeypatch, quantize, large_blocks):
    base = learner(loaders(tok), "llama", {"hidden_size": 64}).save_pretrained("base")
    learn, ctypes = causal_lm_learner(loaders(tok), base, lora=4, quantize=quantize), Mock()
    monkeypatch.setattr("fastlm.kernels.malloc.ctypes", ctypes)
    monkeypatch.setattr("fastlm.kernels.malloc._may_tune_malloc", lambda: True)
    learn.fit_steps(1)
    assert ctypes.CDLL().mallopt.call_args_list[0] == large_blocks  # M_MMAP_MAX, or M_MMAP_THRESHOLD


def test_it_opens_as_it_trained_on_a_card_too_small_for_it_and_goes_on_training(tuned_in_four_bits, tok, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("fastlm.saving.checkpoints.has_own_memory", lambda _: True)
        patch.setattr("fastlm.saving.checkpoints.room_on", lambda _: Path("out/model.safetensors").stat().st_size)
        assert is_quantized(load_lm("out").model)
    further = causal_lm_learner(loaders(tok), "out", lora=4, quantize="4bit")
    assert further.evaluate(TEXT).loss == pytest.approx(tuned_in_four_bits, abs=1e-3)
    further.fit_steps(4, 3e-3)
    assert further.evaluate(TEXT).loss < tuned_in_four_bits
    assert further.lm.origin.parent == "out"
    learner(loaders(tok), "llama").save_pretrained("out")
    assert not is_quantized(load_lm("out").model)
    assert not Path("out/.fastlm-adapters").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="counts pages as Linux does")
def test_a_checkpoint_is_mapped_and_not_read_into_memory():
    def private_bytes():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    write_state(Path("state"), {"weights": [torch.ones(10_000_000) for _ in range(5)]})
    before = private_bytes()
    state = read_state(Path("state"))
    assert sum(tensor[-1] for tensor in state["weights"]) == 5
    assert private_bytes() - before < 50_000_000  # of 200 MB


def test_an_added_token_that_no_row_has_is_not_trained_and_a_run_that_did_train_it_resumes(tok, monkeypatch):
    def run(folder, *cbs):
        torch.manual_seed(0)
        learn = causal_lm_learner(loaders(tok), "base", lora=2)
        learn.fit_steps(4, 1e-2, cbs=[CheckpointCallback(folder, 2), *cbs])
        return learn

    def trains_tokens(learn):
        return any("trainable_tokens" in name for name in weights(learn))

    learner(loaders(tok), "llama").save_pretrained("base")
    tok.add_tokens(["<unused>"])
    assert not trains_tokens(run("today"))
    used = type(loaders(tok)).from_texts([f"{line}<unused>" for line in LINES], tok, seq_len=32)
    assert trains_tokens(causal_lm_learner(used, "base", lora=2))
    with monkeypatch.context() as as_released:
        as_released.setattr("fastlm.train.factory._unused_rows", lambda *_: None)
        straight = run("straight")
        with pytest.raises(RuntimeError, match="crash"):
            run("run", Fail(3))
    assert trains_tokens(straight)
    assert same(weights(run("run")), weights(straight))
