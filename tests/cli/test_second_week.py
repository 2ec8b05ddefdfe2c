"""Real folders, and a model that is tuned again: its parent, what its ancestors trained on, and how it is served."""

import json
import random
import shutil
from pathlib import Path

import datasets
import gguf
import pytest
import torch
from fastai.callback.core import Callback
from helpers import LINES, WORDS, Fail, config, learner, loaders, same, weights, write

from fastlm import CausalLM, CausalLMDataLoaders, CheckpointCallback, causal_lm_learner, load_lm
from fastlm.cli.main import main
from fastlm.text.files import find_files
from fastlm.text.splits import split_folder


def story(seed):
    return " ".join(random.Random(seed).choices(WORDS, k=200))


def run(command):
    assert main(command.split()) == 0


def split_of(*names):
    splits = split_folder(find_files(write(dict.fromkeys(names, "text")), [".py", ".srt"]))
    held_out = [len(files.files) if files else 0 for files in (splits.valid, splits.test)]
    return len(splits.train.files), *held_out


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["src/pkg/core.py", "src/pkg/testing.py", "examples/validation/a.py", "README.md"], (4, 0, 0)),
        (["train.py", "eval.py", "model.py", "test/test_train.py"], (4, 0, 0)),
        (["src/a.py", "train/loop.py", "docs/guide.md"], (3, 0, 0)),
        (["docs/a.md", "docs/b.md", "notes/dev/c.md"], (3, 0, 0)),
        (["en/train/a.txt", "en/valid/b.txt", "de/train/c.txt", "de/valid/d.txt", "de/test/e.txt"], (2, 2, 1)),
        (["corpus/train/testing.py", "corpus/train/test_train.py", "corpus/valid/b.py"], (2, 1, 0)),
        (["train.srt", "valid.srt"], (1, 1, 0)),
        (["a.txt", "b.txt", "test.txt"], (2, 0, 1)),
    ],
)
def test_names_give_a_split_only_where_the_source_is_laid_out_as_splits(names, expected):
    assert split_of(*names) == expected


def test_a_held_out_name_that_is_not_taken_for_a_split_is_named(capsys):
    split_of("docs/a.md", "more/test/c.md")
    assert f"not laid out as splits, so {Path('more/test')} is read like the rest" in capsys.readouterr().err


@pytest.mark.parametrize("names", [["a.srt", "b.srt"], ["train/a.srt", "valid/b.srt", "README.md"]])
def test_a_folder_of_another_extension_names_the_keyword(tok, names):
    folder = write(dict.fromkeys(names, story(0)) | {"cover.png": b"\x89PNG\0"})
    with pytest.raises(ValueError, match=r"holds \.srt files.*extensions=\['\.srt'\]"):
        CausalLMDataLoaders.from_folder(folder, tok)


def test_a_saved_dataset_is_called_that(tok):
    rows = datasets.Dataset.from_dict({"text": LINES})
    rows.save_to_disk("one")
    datasets.DatasetDict(train=rows).save_to_disk("several")
    for folder in ("one", "several"):
        with pytest.raises(ValueError, match="save_to_disk.*load_from_disk"):
            CausalLMDataLoaders.from_folder(folder, tok)


LONG = [{"question": " ".join(WORDS * (12 + n)), "answer": f"cat {n}"} for n in range(8)]
WIDE = {"n_layer": 1, "n_positions": 2048}


def test_conversations_that_fit_the_context_all_train_in_no_more_memory(tok):
    learn, sizes = learner(CausalLMDataLoaders.from_chats(LONG, tok, valid_pct=0), settings=WIDE), []
    lengths = learn.dls.train_ds.full_lengths
    assert lengths.min() < 512 < lengths.max()
    learn.fit(1, cbs=Callback(after_pred=lambda cb: sizes.append(cb.xb[0].shape)))
    assert sum(n_rows for n_rows, _ in sizes) == 8
    assert max(n_rows * width for n_rows, width in sizes) <= 8 * 512


def test_a_run_that_began_with_the_earlier_default_length_keeps_it(tok):
    def fit(folder, *cbs, **options):
        dls = CausalLMDataLoaders.from_chats(LONG, tok, valid_pct=0, bs=1, seed=0, **options)
        learn = learner(dls, settings=WIDE)
        learn.fit(2, cbs=[CheckpointCallback(folder, 1), *cbs])
        return weights(learn)

    with pytest.raises(RuntimeError, match="crash"):
        fit("run", Fail(1), seq_len=512)
    assert same(fit("run"), fit("straight", seq_len=512))


@pytest.fixture
def base(tok):
    torch.manual_seed(0)
    CausalLM(config(n_layer=1), tok).save_pretrained("models/base")
    return "models/base"


def test_a_table_of_two_columns_names_the_flags(base, capsys):
    write({"bash.csv": "request,command\n" + "".join(f"list {line},ls {line}\n" for line in LINES[:9])}, ".")
    assert main(f"train bash.csv --model {base} --out out".split()) == 1
    assert "--user-col and --assistant-col" in capsys.readouterr().err


@pytest.fixture
def first_week(base):
    write({f"train/{n}.txt": story(n) for n in range(4)} | {"valid/a.txt": story(9)})
    run(f"train corpus --model {base} --out v1 --steps 3")


@pytest.mark.filterwarnings("ignore:Skipped 1 file")
def test_a_grown_corpus_is_reviewed_on_its_validation_split(first_week, capsys):
    write({"train/new.txt": story(20)})
    capsys.readouterr()
    run("review v1 corpus")
    said = capsys.readouterr()
    assert "This is its validation split of today" in said.err
    assert "held-out" in said.out
    assert main("review v1 corpus --valid-pct 0.5".split()) == 1
    assert "without that --valid-pct" in capsys.readouterr().err


def test_a_model_is_compared_with_its_parent_and_its_card_names_both(first_week, capsys):
    write({"train/x.txt": story(30), "valid/y.txt": story(31)}, "new")
    run("train new --model v1 --out later/v2 --steps 2")
    capsys.readouterr()
    run("review later/v2 new --json")
    before = json.loads(capsys.readouterr().out)["before"]["loss"]
    learn = causal_lm_learner(CausalLMDataLoaders.from_folder("new", "v1"))
    assert before == pytest.approx(learn.validate()[0], abs=1e-5)
    card = Path("later/v2/README.md").read_text(encoding="utf-8")
    assert "went on from v1, which had had 3 steps" in card
    assert "| steps | 2 |" in card
    run("train new --model v1 --out v1 --overwrite --steps 1")
    assert main("review later/v2 new".split()) == 1
    assert "was tuned from v1, which has moved or been saved over" in capsys.readouterr().err


def test_what_an_ancestor_trained_on_is_not_called_held_out(first_week, capsys):
    write({"train/x.txt": story(30), "valid/y.txt": story(31)}, "second")
    write({"train/x.txt": story(40), "valid/old.txt": story(0)}, "third")
    run("train second --model v1 --out v2 --steps 1")
    assert "earlier run" not in capsys.readouterr().err
    learn = causal_lm_learner(CausalLMDataLoaders.from_folder("third", "v2"))
    learn.fit_steps(1)
    assert "This or an earlier run had 100% of the validation data." in capsys.readouterr().err
    review, alone = learn.review(), learn.review(base=False)
    assert "The base trained on about 100% of the reviewed text, which flatters it." in review.findings
    assert "Training also has 100% of the reviewed data." in alone.findings
    assert "held-out" not in " ".join(review.findings + alone.findings)
    assert not load_lm(learn.save_gguf("v3.gguf")).task.sketch


def test_a_parent_that_did_not_record_its_data_is_said_to_leave_doubt(capsys):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-2" / "model", "old")
    learn = causal_lm_learner(loaders("old", seq_len=8))
    learn.fit_steps(1)
    doubt = "did not record what it trained on"
    assert doubt in capsys.readouterr().err
    assert doubt in " ".join(learn.review().findings)


def test_train_takes_the_columns_and_extensions_of_its_model(base, capsys):
    table = "request,command\n" + "".join(f"list {line[:9]} {i},ls {i}\n" for i, line in enumerate(LINES[:12]))
    write({"a.csv": table, "b.csv": table.replace("list", "show"), "subs/a.srt": story(0), "more/b.srt": story(1)}, ".")
    run(f"train a.csv --model {base} --user-col request --assistant-col command --out chat --steps 1")
    run("train b.csv --model chat --out chat2 --steps 1")
    assert "As for chat: --user-col 'request' --assistant-col 'command'" in capsys.readouterr().err
    assert load_lm("chat2").task.spec.assistant_col == "command"
    run(f"train subs --model {base} --extension .srt --seq-len 16 --out text --steps 1")
    run("train more --model text --out text2 --steps 1")
    assert (load_lm("text2").task.spec.extensions, load_lm("text2").task.spec.seq_len) == ([".srt"], 16)
    write({"plain/a.txt": story(2)}, ".")
    run("train plain --model chat --out other --steps 1")  # where the columns do not fit
    assert load_lm("other").task.spec.kind == "text"


def temperature_of(file):
    field = gguf.GGUFReader(file).fields.get("general.sampling.temp")
    return field and field.contents()


def test_single_exchanges_are_served_greedily_and_conversations_are_not(tok, capsys):
    turns = [[{"role": "user", "content": line[:9]}, {"role": "assistant", "content": "cat"}] for line in LINES[:9]]
    single, longer = (learner(CausalLMDataLoaders.from_chats([each * n for each in turns], tok)) for n in (1, 2))
    single.fit_steps(1)
    longer.fit_steps(1)
    assert temperature_of(load_lm(single.save_pretrained("single")).save_gguf("a/single.gguf")) == 0
    assert "PARAMETER temperature 0\n" in Path("a/Modelfile").read_text(encoding="utf-8")
    assert "served greedily, as it is graded" in capsys.readouterr().err
    run("export single --gguf b/single.gguf --temperature 0.5")
    assert temperature_of("b/single.gguf") == 0.5
    assert temperature_of(longer.save_gguf("c/longer.gguf")) is None
    assert "greedily" not in capsys.readouterr().err


def test_train_shows_its_common_flags_and_the_rest_on_request(capsys):
    shown = {}
    for flag in ("--help", "--help-all"):
        with pytest.raises(SystemExit):
            main(["train", flag])
        shown[flag] = capsys.readouterr().out
    assert all(flag in shown["--help"] for flag in ("--minutes", "--label-col", "--help-all"))
    assert "--checkpoint-every" not in shown["--help"]
    assert "--checkpoint-every" in shown["--help-all"]
