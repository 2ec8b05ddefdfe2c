"""Lays out the files that the tutorials read, in a temporary folder.

FASTLM_DATA names the benchmarks' data folder; without it Python's help text and made-up instructions stand in.
FASTLM_QUICK=1, as in `make test`, shrinks every tutorial to seconds: tiny models take the names of the real ones, and
no fit has more than 30 steps, or two seconds.
"""

import json
import os
import shlex
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import fastlm

QUICK = bool(os.environ.get("FASTLM_QUICK"))


def _stand_ins(texts: list[str]) -> None:
    tokenizer = fastlm.train_tokenizer(texts, 400)
    for name in ("gpt2", "distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"):
        fastlm.CausalLM(fastlm.gpt2_config(n_layer=1, n_embd=32), tokenizer).save_pretrained(name)


def _shorten_fits(folder: Path) -> None:
    "Only while working in `folder`: nbdev goes on to run other notebooks in the same process."
    fit_steps, fine_tune = fastlm.CausalLMLearner.fit_steps, fastlm.CausalLMLearner.fine_tune

    def fit_briefly(learn: fastlm.CausalLMLearner, n_steps: int, *args: object, **options: object) -> None:
        if n_steps > 30 and Path.cwd() == folder:
            n_steps = 30
            if "valid_every" in options:
                options["valid_every"] = 15
        fit_steps(learn, n_steps, *args, **options)

    def tune_briefly(learn: fastlm.CausalLMLearner, *args: object, **options: object) -> None:
        if not args and Path.cwd() == folder:
            options["minutes"] = 0.03
        fine_tune(learn, *args, **options)

    fastlm.CausalLMLearner.fit_steps, fastlm.CausalLMLearner.fine_tune = fit_briefly, tune_briefly


def _instructions() -> list[dict[str, str]]:
    answers = [{"output": f"{2 * n}.", "chosen": f"Gladly: {2 * n}.", "rejected": "Count it."} for n in range(1100)]
    return [{"instruction": "Double it.", "input": str(n), **answer} for n, answer in enumerate(answers)]


def _made_up_intents(folder: Path) -> None:
    folder.mkdir()
    rows = [f"My {thing} {n} is lost,{thing}_lost" for n in range(12) for thing in ("card", "code")]
    for split in ("train_10", "test"):
        (folder / f"{split}.csv").write_text("\n".join(["text,category", *rows]))


def _made_up_restaurants(folder: Path) -> None:
    folder.mkdir()
    rows = [{"text": f"Inn {n} is by the river.", "fields": {"name": f"Inn {n}"}} for n in range(24)]
    for split, part in {"train": rows[:20], "test": rows[20:]}.items():
        (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, part)))


def _made_up_geography(folder: Path) -> None:
    folder.mkdir()
    with closing(sqlite3.connect(folder / "geography.sqlite")) as database:
        database.executescript("CREATE TABLE lake (area); INSERT INTO lake VALUES (3), (8), (21);")
    rows = [f"lakes over {n},SELECT area FROM lake WHERE area > {n};" for n in range(24)]
    for split, part in {"train": rows[:20], "test": rows[20:]}.items():
        (folder / f"{split}.csv").write_text("\n".join(["question,answer", *part]))


def shell(command: str) -> None:
    "Run a fastlm command, and print what a terminal would show."
    words = shlex.split(command)[1:]
    if QUICK:  # in this process, where fits are short
        with patch("signal.signal"):  # nbdev runs cells in a thread, which cannot set a handler
            assert fastlm._load("cli.main").main(words) == 0
        return
    done = subprocess.run([sys.executable, "-m", "fastlm", *words], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    print(done.stdout.decode())
    done.check_returncode()


def enter() -> None:
    "Move to a new folder with the tutorials' corpora, tables and files of instructions."
    data = Path(os.environ["FASTLM_DATA"]).resolve() if "FASTLM_DATA" in os.environ and not QUICK else None
    os.chdir(tempfile.mkdtemp())
    os.environ["FASTLM_CACHE"] = os.path.abspath("cache")
    train, valid = fastlm._load("cli.commands").demo_texts()
    plays = (data / "tinyshakespeare.txt").read_text() if data else "\n".join(train).replace(". ", ".\n")
    if QUICK:
        train, valid, plays = [text[:900] for text in train[:3]], [valid[0][:900]], plays[:20_000]
        _stand_ins(train)
        _shorten_fits(Path.cwd())
    for split, texts in {"train": train, "valid": valid}.items():
        Path("corpus", split).mkdir(parents=True)
        for i, text in enumerate(texts):
            Path("corpus", split, f"{i:02}.txt").write_text(text, encoding="utf-8")
    shutil.copytree(data / "eca-de-queiros" if data else "corpus", "portuguese")
    if data:
        shutil.copytree(data / "banking77", "banking77")
        shutil.copytree(data / "e2e", "e2e")
        shutil.copytree(data / "geoquery", "geoquery")
    else:
        _made_up_geography(Path("geoquery"))
        _made_up_restaurants(Path("e2e"))
        _made_up_intents(Path("banking77"))
    Path("shakespeare.txt").write_text(plays, encoding="utf-8")
    records = json.loads((data / "instructions.json").read_bytes()) if data else _instructions()
    records = records[:1050] if QUICK else records
    Path("instructions.json").write_text(json.dumps(records))
    Path("support.jsonl").write_text("\n".join(map(json.dumps, records[:24])))
