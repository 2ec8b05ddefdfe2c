"""Small runs that earlier releases stopped half-way, to be resumed and opened by today's code.

With a release on the path, `python released_runs.py FOLDER NAME...` writes the fixtures of those runs in FOLDER.
"""

import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import fastai
import torch
import transformers
from fastai.callback.core import Callback
from fastai.callback.tracker import EarlyStoppingCallback

import fastlm
from fastlm import CausalLMDataLoaders, CheckpointCallback, causal_lm_learner

FIRST = Path(__file__).resolve().parents[1] / "fixtures" / "format-1"
TEXT = json.loads((FIRST / "expected.json").read_text())["text"]
TEXTS = [TEXT[start : start + 9] for start in range(0, 40, 2)]
ROWS = [{"text": text, "label": [" cat", " owl"][i % 2]} for i, text in enumerate(TEXTS)]
PAIRS = [{"prompt": text, "chosen": " cat", "rejected": " owl"} for text in TEXTS]
SHARED = {"bs": 2, "seed": 0, "device": "cpu"}
RECORDS = SHARED | {"chat_template": False}
VERSIONS = {"fastai": fastai.__version__, "transformers": transformers.__version__}


def copy_models():
    "Put the models where the runs look for them, in the working folder."
    shutil.copytree(FIRST / "gpt2", "base", dirs_exist_ok=True)
    shutil.copytree(FIRST / "gru", "gru", dirs_exist_ok=True)


def loaders(name):
    if name == "dpo":
        return CausalLMDataLoaders.from_preferences(PAIRS, "base", PAIRS[:4], **RECORDS)
    if name == "grpo":
        return CausalLMDataLoaders.from_prompts(TEXTS, "base", TEXTS[:4], **RECORDS)
    if name == "split_rows":
        columns = {"user_col": "text", "assistant_col": "label"}
        return CausalLMDataLoaders.from_chats(ROWS, "base", valid_pct=0.25, **columns, **RECORDS)
    if name == "split_texts":
        return CausalLMDataLoaders.from_texts(TEXTS, "base", valid_pct=0.25, seq_len=8, **SHARED)
    return CausalLMDataLoaders.from_texts(TEXTS, "base", [TEXT], seq_len=8, **SHARED)


def learner(name):
    def has_t(answer, reference):
        return answer.count("t") / 4

    options = {
        "replay": lambda: {"replay": True},
        "replayed_texts": lambda: {"replay": TEXTS[:3]},
        "grpo": lambda: {"objective": fastlm.GRPO(has_t, group=4, max_new_tokens=4)},
        "teacher": lambda: {"objective": fastlm.Distill("gru")},
        "sampled_softmax": lambda: {"sampled_softmax": True},
        "lora": lambda: {"lora": 16},
    }
    torch.manual_seed(0)
    return causal_lm_learner(loaders(name), "base", **options.get(name, dict)())


def fit(name, learn, *cbs):
    if name == "fine_tune":
        learn.fine_tune(1, cbs=list(cbs))
    elif name == "by_itself":
        learn.fine_tune(base_lr=1e-2, valid_every=2, cbs=[*cbs, EarlyStoppingCallback(min_delta=9, patience=3)])
    else:
        learn.fit_steps(6, None if name in ("default_rate", "lora") else 1e-2, cbs=list(cbs))


class Stop(Callback):
    def before_batch(self):
        if self.training and self.train_iter == 3:
            raise ZeroDivisionError("stop")


def write_fixtures(folder, names):
    copy_models()
    expected = {"versions": VERSIONS}
    for name in names:
        with suppress(ZeroDivisionError):
            fit(name, learner(name), CheckpointCallback(folder / name, 3, keep=1), Stop())
        learn = learner(name)
        fit(name, learn)
        expected[name] = {"loss": learn.validate()[0], "greedy": learn.generate("the", 12, 0)}
        if name not in ("default_rate", "typed_rate", "fine_tune", "by_itself", "lora"):
            learn.export(folder / name / "export.pkl")
        if name.startswith("split"):
            learn.save_pretrained(folder / name / "model")
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]), sys.argv[2:])
