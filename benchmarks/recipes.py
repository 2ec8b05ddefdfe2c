"""Recipes with a figure to expect."""

from pathlib import Path

from benchmarks.harness import Result, run, table


def wikitext_job(data: str) -> Result:
    from fastlm import load_lm

    return load_lm("gpt2").evaluate(Path(data, "wikitext-2-test.txt"), seq_len=1024).to_dict()


def wikitext(data: str, repeats: int) -> None:
    "gpt2 on WikiText-2 at seq_len 1024; expect perplexity 29.944 over 287,643 tokens"
    result = run("recipes.wikitext_job", data=data)
    table(["perplexity", "tokens"], [[result["perplexity"], result["n_tokens"]]])


def characters_job(data: str) -> Result:
    from fastai.torch_core import set_seed

    from fastlm import CausalLMDataLoaders, causal_lm_learner, gpt2_config, train_tokenizer

    set_seed(0)
    text = Path(data, "tinyshakespeare.txt").read_text()
    train, valid = text[: len(text) * 9 // 10], text[len(text) * 9 // 10 :]
    tokenizer = train_tokenizer([train], kind="char")
    dls = CausalLMDataLoaders.from_texts([train], tokenizer, [valid], bs=12, seq_len=64, seed=0)
    learn = causal_lm_learner(dls, gpt2_config("tiny", n_positions=64))
    learn.fit_steps(2000)
    return {"loss": learn.final_record[1], "sample": repr(learn.generate("ROMEO:", 50, seed=0))}


def nanogpt(data: str, repeats: int) -> None:
    "nanoGPT's CPU recipe, published at loss 1.88; expect 1.80 or lower"
    result = run("recipes.characters_job", data=data)
    table(["loss", "sample"], [[result["loss"], result["sample"]]])
