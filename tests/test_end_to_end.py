import pytest
import transformers as hf
from helpers import LINES, learner, plain_loss, write
from huggingface_hub import ModelCard

from fastlm import CausalLMDataLoaders, causal_lm_learner
from fastlm.cli.main import main


def test_the_five_lines_on_distilgpt2():
    corpus = write({"train/a.txt": "\n".join(LINES[:30]), "valid/b.txt": "\n".join(LINES[60:])})
    dls = CausalLMDataLoaders.from_folder(corpus, "distilgpt2", bs=2, seq_len=32, seed=0, device="cpu")
    learn = causal_lm_learner(dls, drop_mult=0.3)
    before = learn.validate()[2]
    learn.fit_one_cycle(1, slice(2e-5, 2e-4))
    model = hf.AutoModelForCausalLM.from_pretrained(folder := learn.save_pretrained("my-gpt2"))
    loss, _, perplexity = learn.validate()
    assert perplexity < 0.7 * before and loss == pytest.approx(plain_loss(model, dls.valid)[0].item(), abs=1e-4)
    assert hf.pipeline("text-generation", str(folder), device="cpu")("It was", max_new_tokens=5, do_sample=False)[0][
        "generated_text"
    ] == learn.generate("It was", 5, 0)
    assert ModelCard.load(folder / "README.md").data.base_model == "distilgpt2"


def test_the_demo(dls, capsys):
    learner(dls, settings={"n_positions": 128}).save_pretrained("base")
    assert main(["demo", "--model", "base", "--steps", "5"]) == 0
    before, after = (
        float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if "fine-tuning: perplexity" in line
    )
    assert after < before
