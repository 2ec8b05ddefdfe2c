"""Lays out the files that the tutorials read, in a temporary folder.

FASTLM_DATA names a folder with tinyshakespeare.txt and eca-de-queiros/; without it Python's help text stands in.
FASTLM_QUICK=1, as in `make test`, shrinks every tutorial to seconds.
"""

import os
import shutil
import tempfile
from pathlib import Path

import fastlm

QUICK = bool(os.environ.get("FASTLM_QUICK"))


def sized(full: int, quick: int) -> int:
    return quick if QUICK else full


def enter() -> None:
    "Move into a new folder that holds corpus/, portuguese/ and shakespeare.txt."
    data = Path(os.environ["FASTLM_DATA"]).resolve() if "FASTLM_DATA" in os.environ and not QUICK else None
    os.chdir(tempfile.mkdtemp())
    os.environ["FASTLM_CACHE"] = os.path.abspath("cache")
    train, valid = fastlm._load("cli.demo").demo_texts()
    for split, texts in {"train": train[: sized(len(train), 3)], "valid": valid[: sized(len(valid), 1)]}.items():
        Path("corpus", split).mkdir(parents=True)
        for i, text in enumerate(texts):
            Path("corpus", split, f"{i:02}.txt").write_text(text[: sized(len(text), 600)], encoding="utf-8")
    shutil.copytree(data / "eca-de-queiros" if data else "corpus", "portuguese")
    plays = (data / "tinyshakespeare.txt").read_text() if data else "\n".join(train).replace(". ", ".\n")
    Path("shakespeare.txt").write_text(plays[: sized(len(plays), 20_000)], encoding="utf-8")
