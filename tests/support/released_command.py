"""A run of `fastlm train --steps` that a release stopped after its best validation.

With a release on the path, `python released_command.py FOLDER` writes its fixture in FOLDER.
"""

import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from helpers import Fail
from released_runs import TEXT, copy_models

from fastlm import load_lm
from fastlm.cli.main import main

FLAGS = "--steps 12 --valid-every 2 --lr 0.05 --seed 0 --bs 2 --seq-len 8 --checkpoint-every 7 --keep 1"
VALID = TEXT[24:]


def train(out, *more):
    "Run the command, with its checkpoints in the folder `run`."
    copy_models()
    for split, text in {"train": TEXT[:23], "valid": VALID}.items():
        Path("corpus", split).mkdir(parents=True, exist_ok=True)
        Path("corpus", split, "a.txt").write_text(text)
    return main([*f"train corpus --model base --out {out} --checkpoint-dir run {FLAGS}".split(), *more])


def write_fixture(folder):
    with patch("fastlm.cli.training.SampleCallback", lambda *_: Fail(7)), suppress(RuntimeError):
        train("stopped", "--sample", "a")
    shutil.copytree("run", folder / "run")
    train("out")
    (folder / "expected.json").write_text(json.dumps({"loss": load_lm("out").evaluate(VALID).loss}) + "\n")


if __name__ == "__main__":
    write_fixture(Path(sys.argv[1]))
