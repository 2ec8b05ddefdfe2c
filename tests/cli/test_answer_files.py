"""`fastlm answer` copies a table unchanged, and goes on only with its own job."""

import csv
import shutil
from pathlib import Path

import pytest
import torch
from helpers import LINES, config, write

from fastlm import CausalLM, load_lm
from fastlm.cli import answer_files
from fastlm.cli.job_files import JobFile, job_file
from fastlm.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:.*were cut at")
OUT = Path("out.csv")
SAMPLED = "--temperature 1 --seed 3 --max-new-tokens 4"


@pytest.fixture
def answer(tok, capsys, monkeypatch):
    "Runs the command, and returns its status and its messages."
    monkeypatch.delenv("FASTLM_DEBUG", raising=False)
    monkeypatch.setattr(answer_files, "_AT_A_TIME", 4)
    CausalLM(config(n_layer=1, initializer_range=0.4), tok).save_pretrained("model")
    write({"in.csv": "question,note\n" + "".join(f"{line[:9]},n {i}\n" for i, line in enumerate(LINES[:10]))}, ".")

    def run(flags=SAMPLED, data="in.csv", out=OUT):
        capsys.readouterr()
        try:
            status = main(f"answer model {data} --out {out} {flags}".split())
        except SystemExit as exit:
            status = exit.code
        return status, capsys.readouterr().err

    return run


def stop_in_second_part(monkeypatch, answer, n_bytes):
    write_pending = JobFile._write_pending

    def killed(file, n_written):
        if file.progress.n_rows < 8:
            return write_pending(file, n_written)
        with open(file.path, "ab") as opened:
            opened.write(file.progress.pending.encode()[:n_bytes])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(JobFile, "_write_pending", killed)
        assert answer()[0] == 130


@pytest.mark.parametrize("n_bytes", [0, 7, None])
def test_a_resumed_seeded_run_writes_the_file_of_an_unbroken_one(answer, monkeypatch, n_bytes):
    assert answer(out="whole.csv")[0] == 0
    stop_in_second_part(monkeypatch, answer, n_bytes)
    assert "8 of 10 rows already" in answer()[1]
    assert "10 of 10 rows already" in answer()[1]
    assert OUT.read_bytes() == Path("whole.csv").read_bytes()


def retrain():
    lm = load_lm("model")
    with torch.no_grad():
        lm.model.transformer.h[0].mlp.c_fc.weight[-1, -1] += 1e-3
    lm.save_pretrained("model")


@pytest.mark.parametrize(
    "change, flags, cause",
    [
        (retrain, SAMPLED, "in its model"),
        (lambda: write({"in.csv": Path("in.csv").read_text().replace("n 9", "m 9")}, "."), SAMPLED, "in its input"),
        (lambda: OUT.write_bytes(OUT.read_bytes().replace(b"n 1", b"m 1")), SAMPLED, "was changed"),
        (lambda: OUT.write_bytes(OUT.read_bytes() + b"mine"), SAMPLED, "was changed"),
        (lambda: Path(".out.csv.fastlm.json").unlink(), SAMPLED, "If an earlier fastlm left it half done"),
        (list, "--choices cat dog", "in its settings"),
        (list, f"{SAMPLED} --user-col note", "in its settings"),
        (list, f"{SAMPLED} --system Hi", "in its settings"),
    ],
)
def test_another_job_is_refused_and_the_file_left_alone(answer, monkeypatch, change, flags, cause):
    stop_in_second_part(monkeypatch, answer, 7)
    change()
    before = OUT.read_bytes()
    status, message = answer(flags)
    assert (status, OUT.read_bytes()) == (1, before)
    assert cause in message
    assert "--overwrite" in message
    assert answer(f"{flags} --overwrite")[0] == 0


@pytest.mark.parametrize("own", ["question,answer\nWhy?,Mine", "question,answer,third\nWhy?,Mine,3\n", ""])
def test_a_users_own_file_and_the_input_are_never_written(answer, own):
    write({"why.csv": "question\nWhy?\nHow?\n", "out.csv": own}, ".")
    assert answer(data="why.csv")[0] == answer("--overwrite", "why.csv", "why.csv")[0] == 1
    assert OUT.read_text() == own
    assert Path("why.csv").read_text() == "question\nWhy?\nHow?\n"


def test_one_run_at_a_time_writes_a_file(answer):
    with job_file(OUT, {}, overwrite=False):
        assert "Another run is writing" in answer("--overwrite")[1]
    assert answer("--overwrite")[0] == 0


def test_a_record_of_format_1_resumes():
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "answers-1", ".", dirs_exist_ok=True)
    with job_file(OUT, {"input": "a", "model": "b", "settings": "c"}, overwrite=False) as file:
        assert file.progress.n_rows == 2
    assert OUT.read_text() == "question,answer\nWhy?,So.\nHow?,Thus.\n"


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--choices lables.txt", "no file of choices lables.txt"),
        ("--choices cat,dog,owl", "several with spaces between"),
        ("--choices cat dog --max-new-tokens 3", "never cut"),
        ("--top-k 3", "goes with --temperature"),
        ("--assistant-col note", "is for grade"),
        ("--text-col note --user-col question", "Pass one"),
        ("--user-col qestion", "no column 'qestion'"),
    ],
)
def test_a_flag_that_would_have_no_effect_is_an_error(answer, flags, message):
    status, said = answer(flags)
    assert status
    assert message in said
    assert not OUT.exists()


@pytest.mark.filterwarnings("default:.*broken rows")
def test_bad_rows_are_skipped_and_counted_if_asked(answer):
    write({"in.jsonl": '{"question": "a"}\n{oops\n{"messages": [{"role": "narrator"}]}\n{"question": "b"}\n'}, ".")
    assert answer(data="in.jsonl")[0] == 1
    assert "2 broken rows" in answer("--bad-rows skip", "in.jsonl")[1]
    assert [row["question"] for row in csv.DictReader(OUT.read_text().splitlines(True))] == ["a", "b"]


def test_cells_are_copied_as_they_were_but_for_formulas(answer):
    write({"in.csv": 'x,x,question\r\n007,+1-555-0100,cat\r\n1.50,NA,\r\n"a\r\nb","c\rd",dog\r\n', "labels": "ok"}, ".")
    said = answer("--choices labels")[1]
    assert OUT.read_bytes() == b'x,x,question,answer\n007,\'+1-555-0100,cat,ok\n1.50,NA,,\n"a\r\nb","c\rd",dog,ok\n'
    assert "1 cell(s)" in said
    assert ".jsonl" in said


@pytest.mark.parametrize("name", ["in.jsonl", "in.json"])
def test_json_values_are_copied_as_they_were(answer, name):
    record = '{"price": 1.50, "gap": NaN, "top": -Infinity, "none": null, "question": "cat"'
    write({name: record + "}\n", "labels": "=x"}, ".")
    answer("--choices labels", name, "out.jsonl")
    assert Path("out.jsonl").read_text() == record + ', "answer": "=x"}\n'
