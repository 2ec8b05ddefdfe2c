"""A labeller as a release stored it, in every format.

With a release on the path, `python released_labellers.py FOLDER` writes its fixtures in FOLDER.
"""

import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import torch
from helpers import LINES, TEXT, Fail
from released_runs import VERSIONS

import fastlm
from fastlm import CausalLMDataLoaders, CheckpointCallback, causal_lm_learner
from fastlm.cli.main import main

LABELS = ["cat", "dog", "owl"]
ROWS = [{"text": f"{line[:9]} {i}", "category": LABELS[i % 3]} for i, line in enumerate(LINES[:24])]
SHARED = {"valid_pct": 0.25, "bs": 4, "seed": 0, "device": "cpu"}


def as_chats():
    return CausalLMDataLoaders.from_chats(ROWS, "base", user_col="text", assistant_col="category", **SHARED)


def as_labels():
    return CausalLMDataLoaders.from_labels(ROWS, "base", **SHARED)


def learner(dls, **options):
    torch.manual_seed(0)
    return causal_lm_learner(dls, "base", **options)


def write_fixtures(folder):
    torch.manual_seed(0)
    config = fastlm.gpt2_config(n_layer=1, n_embd=8, n_head=2, n_positions=64)
    fastlm.CausalLM(config, fastlm.train_tokenizer([TEXT], 270)).save_pretrained("base")
    shutil.copytree("base", folder / "base")
    loaders = as_labels if hasattr(CausalLMDataLoaders, "from_labels") else as_chats
    with suppress(RuntimeError):
        learner(loaders()).fit_steps(6, 1e-2, cbs=[CheckpointCallback(folder / "run", 3, keep=1), Fail(3)])
    learn = learner(loaders(), model_dir=".")
    learn.fit_steps(6, 1e-2)
    shutil.copy(learn.save("trained"), folder)
    learn.export(folder / "export.pkl")
    learn.save_pretrained(folder / "model")
    learn.save_gguf(folder / "model.gguf", "f32")
    (folder / "new.csv").write_text("text\nthe cat\na dog\n")
    main(["answer", str(folder / "model"), str(folder / "new.csv"), "--out", str(folder / "done.csv")])
    table = learn.grade().table
    expected = {"loss": learn.validate()[0], "valid": table.prompt.tolist(), "answers": table.answer.tolist()}
    (folder / "expected.json").write_text(json.dumps(expected | {"versions": VERSIONS}, indent=1) + "\n")


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
