import io
import json
import os
import shlex
import shutil
import signal
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import LINES, TEXT, learner, python, write

import fastlm
from fastlm.cli.main import main, make_parser
from fastlm.runtime.messages import printable
from fastlm.train.step import Step


@pytest.fixture
def cli(capsys, dls, monkeypatch):
    monkeypatch.delenv("FASTLM_DEBUG", raising=False)
    write({"train/a.txt": "\n".join(LINES[:60]), "valid/b.txt": "\n".join(LINES[60:])})
    learner(dls).save_pretrained("base")

    def run(line):
        capsys.readouterr()
        try:
            status = main(line.split())
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


def test_help_does_not_import_torch():
    done = python("-X", "importtime", "-m", "fastlm", "train", "--help-all")
    assert "--drop-mult" in done.stdout and "torch" not in done.stderr and "transformers" not in done.stderr
    assert fastlm.__version__ in python("-m", "fastlm", "--version").stdout


def test_train_generate_evaluate_report(cli):
    status, out, err = cli("train corpus --model base --out out --epochs 2 --bs 4 --lr 1e-3:1e-2 --seed 0")
    assert status == 0 and out.count("\n") == 1 and "valid_loss" in err and "\r" not in err
    assert (
        cli("generate out --prompt the --seed 1 --max-new-tokens 9")[1]
        == printable(fastlm.load_lm("out").generate("the", 9, seed=1)) + "\n"
    )
    assert f"{json.loads(cli('evaluate out corpus/valid --json')[1])['perplexity']:.3f}" in out
    assert json.loads(cli("report corpus --tokenizer base --json")[1])["train"]["files"] == 1


@pytest.mark.parametrize(
    "flags",
    [
        "--new-model tiny --vocab-size 280",
        "--new-model gru --new-tokenizer char --lowercase --by-line",
        "--model base --new-tokenizer bpe",
        "--model base --lora 2 --adapter-only --sample the --sample-every 1",
    ],
)
def test_other_kinds_of_training(cli, flags):
    assert cli(f"train corpus/train/a.txt --out out --steps 2 --seq-len 16 {flags}")[0] == 0
    assert cli("generate out --prompt the --max-new-tokens 2")[1].startswith("the")


def test_a_model_is_never_overwritten_unasked(cli):
    before = Path("base/model.safetensors").read_bytes()
    status, _, err = cli("train corpus --model base --out base")
    assert status == 1 and "--overwrite" in err and Path("base/model.safetensors").read_bytes() == before
    assert (
        cli("train corpus --model base --out base --overwrite")[0] == 0
        and Path("base/model.safetensors").read_bytes() != before
    )
    first, again = (cli("train corpus --model base --out out --steps 3 --checkpoint-every 2") for _ in range(2))
    assert first[:2] == again[:2] and "already finished" in again[2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train nowhere --model base --out out", "no file or folder"),
        ("train corpus --model base --out corpus/train/a.txt/x", "is a file"),
        ("train corpus --model base --out out --seq-len 99", "--seq-len 64"),
        ("train corpus --model base --out out --bs 0", "at least 1"),
        ("train corpus/train --model corpus --out out", "tokenizer"),
        ("generate base --temperature -1", "negative"),
        ("evaluate base latin.txt", "--encoding 'cp1252'"),
    ],
)
def test_a_mistake_is_one_message(cli, line, message):
    Path("latin.txt").write_bytes(b"caf\xe9 au lait")
    status, out, err = cli(line)
    assert status and not out and message in err and "Traceback" not in err and "valid_loss" not in err


def test_an_ascii_locale_reads_and_prints_any_text(dls):
    learner(dls, "gru").save_pretrained("gru")
    write({"a.txt": "ação 日本 " + TEXT})
    code = """import fastlm, transformers
transformers.AutoModelForCausalLM.from_pretrained("gru")
dls = fastlm.CausalLMDataLoaders.from_file("corpus/a.txt", "gru", shuffle=False)
dls.show_batch()"""
    done = python("-c", code, env=os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"})
    assert "a\\xe7\\xe3o \\u65e5\\u672c" in done.stdout and "Warning" not in done.stderr


def test_conversations_and_preferences_from_a_shell(cli, monkeypatch):
    Path("faq.csv").write_text("question,answer\n" + "".join(f"{line[:9]},the cat\n" for line in LINES))
    Path("pairs.json").write_text(json.dumps([{"prompt": line[:9], "chosen": "a", "rejected": "b"} for line in LINES]))
    assert cli("train faq.csv --new-model gru --new-tokenizer char --out new --steps 1")[0] == 0
    assert cli("train faq.csv --model base --out out --steps 60 --lr 2e-2")[0] == 0
    monkeypatch.setattr("sys.stdin", io.StringIO("the dog\n"))
    assert cli("chat out --temperature 0")[:2] == (0, "the cat\n")
    typed = io.StringIO("a\nthe\n")
    typed.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", typed)
    assert cli("chat out --temperature 0 --max-new-tokens 4")[1].count("> ") == 3
    assert "margin" in cli("train pairs.json --model out --out polite --beta 0.2")[1]
    review = json.loads(cli("review polite pairs.json --json --html review.html")[1])
    assert review["preference_accuracy"] == 1 and Path("review.html").exists()


def test_the_best_weights_the_history_and_an_export(cli, monkeypatch):
    flags = "--steps 400 --valid-every 10 --lr 3e-2 --keep-best --patience 2 --seed 0"
    assert cli(f"train corpus --model base --out out {flags}")[0] == 0
    losses = pd.read_csv("out/history.csv").valid_loss
    assert losses.argmin() == len(losses) - 3 < 37
    assert json.loads(cli("evaluate out corpus --json")[1])["valid"]["loss"] == pytest.approx(losses.min(), abs=1e-4)
    assert cli("export out --gguf out.gguf")[:2] == (0, "out.gguf\n")
    monkeypatch.setattr("sys.stdin", io.StringIO("the owl\n"))
    assert cli("generate out --max-new-tokens 0")[1] == "the owl\n"


STOPPERS = """
import os, signal
calls = []

def raises(answer, reference):
    raise KeyError("oops")

def turns_into_text(answer, reference):
    calls.append(answer)
    return len(calls) % 2 if len(calls) < 20 else "high"

def terminates(answer, reference, prompt):
    if answer not in (reference, prompt[-1]["content"]):  # which are the baselines' answers
        os.kill(os.getpid(), signal.SIGTERM)

def batched(completions, **kwargs):
    return [0]
"""
TRAIN_QA = "train qa.csv --model base --out out --steps 3 --bs 2 --chat-template none"


@pytest.fixture
def questions(cli):
    write({"qa.csv": "question,answer\n" + "".join(f"{line[:8]},cat\n" for line in LINES[:20]), "g.py": STOPPERS}, ".")


@pytest.mark.parametrize(
    "flags, status",
    [
        ("--grader g.py:raises --max-new-tokens 2", 1),
        ("--grader g.py:raises --max-new-tokens 2 --checkpoint-every 50", 1),
        ("--reward g.py:turns_into_text --max-new-tokens 2", 1),
        ("--grader g.py:terminates --max-new-tokens 2", 128 + signal.SIGTERM),
    ],
)
def test_whatever_stops_a_run_its_weights_are_saved(cli, questions, flags, status):
    result = cli(f"{TRAIN_QA} {flags}")
    assert result[0] == status
    assert f"The weights so far are in {Path('out-interrupted').resolve()}." in result[2].splitlines()[-1]
    assert not torch.equal(*(fastlm.load_lm(name).model.lm_head.weight for name in ("base", "out-interrupted")))


def test_a_validation_that_runs_out_of_memory_keeps_the_weights(cli, questions, monkeypatch):
    monkeypatch.setattr(Step, "validate", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    assert "The weights so far are in" in cli(TRAIN_QA)[2]


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--reward g.py:batched", "def grader(answer, reference)"),
        ("--grader g.py:batched", "def grader(answer, reference)"),
        ("--group 4", "--group goes with --reward"),
    ],
)
def test_what_can_be_checked_is_checked_before_the_first_step(cli, questions, flags, message):
    assert message in cli(f"{TRAIN_QA} {flags}")[2]
    assert not list(Path().glob("out*"))


@pytest.mark.parametrize("flags, free", [("", 1_000), ("--checkpoint-every 1", 200_000)])
def test_a_disk_with_no_room_is_found_before_the_first_step(cli, questions, monkeypatch, flags, free):
    usage = shutil.disk_usage(".")._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "MB free" in cli(f"{TRAIN_QA} {flags}")[2]
    assert not list(Path().glob("out*"))


def test_help_opens_with_examples_that_parse_and_a_dozen_flags(capsys):
    for command in ("train", "grade", "answer", "review", "export", "generate", "chat", "evaluate", "report", "demo"):
        with pytest.raises(SystemExit):
            make_parser().parse_args([command, "--help"])
        usage, _, examples, *groups = capsys.readouterr().out.split("\n\n")
        options = next(group for group in groups if group.startswith("options:"))
        assert "\n" not in usage and options.count("\n  --") <= 13
        for example in examples.splitlines():
            words = shlex.split(example)[1:]
            for name in {"corpus", "data.csv", "test.csv", "new.csv"} & {*words}:
                Path(name).touch()
            assert make_parser().parse_args(words).command == command


def test_the_command_gives_no_advice_in_python(cli, questions):
    said = cli("train qa.csv --model base --out out --bs 2 --chat-template none")[2]
    assert "so a further run" in said
    assert "fine_tune()" not in said
