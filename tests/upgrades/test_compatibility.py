"""What users have stored, and the names that they have written programs against."""

import json
import pickle
import pickletools
import shutil
import sys
import zipfile
from pathlib import Path
from unittest.mock import patch

import fastai.text.all
import pytest
import released_command
import released_labellers
import released_runs
import transformers
from helpers import LINES, Fail, SimPO, learner, loaders, texts, tokens

import fastlm
from fastlm import (
    CausalLMDataLoaders,
    CheckpointCallback,
    Graded,
    SampleCallback,
    causal_lm_learner,
    exact_match,
    load_lm,
)
from fastlm.cli.main import main
from fastlm.data.report import describe
from fastlm.runtime.messages import FastlmWarning
from fastlm.saving.states import read_state
from fastlm.text.corpus_notes import CorpusNotes, Fact
from fastlm.tokens.packs import Pack

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


def fixture_learner():
    dls = CausalLMDataLoaders.from_texts(
        [EXPECTED["text"]], FIXTURES / "gpt2", [EXPECTED["text"]], bs=2, seq_len=8, seed=0, device="cpu"
    )
    return causal_lm_learner(dls, FIXTURES / "gpt2", path=FIXTURES)


@pytest.mark.parametrize("name", ["gpt2", "gru"])
def test_a_saved_model_opens(name):
    assert load_lm(FIXTURES / name).evaluate(EXPECTED["text"]).loss == pytest.approx(EXPECTED[name], abs=1e-4)


def test_a_checkpoint_resumes():
    learn = fixture_learner()
    learn.fit_steps(6, 1e-2, cbs=[CheckpointCallback(shutil.copytree(FIXTURES / "run", "run")), Fail(3)])
    assert learn.validate()[0] == pytest.approx(EXPECTED["trained"], abs=1e-4)


def test_a_checkpoint_with_unweighted_batches_of_lines_ends_as_it_would_have():
    text, saved = EXPECTED["text"], FIXTURES.with_name("format-1-lines")

    def fit(*cbs):
        lines = [text[:n] for n in range(1, len(text), 2)]
        dls = CausalLMDataLoaders.from_texts(lines, FIXTURES / "gru", [text], by_line=True, bs=2, seed=0, device="cpu")
        learn = causal_lm_learner(dls, FIXTURES / "gru")
        learn.fit_steps(12, 1e-2, cbs=list(cbs))
        return learn.validate()[0]

    expected = pytest.approx(json.loads((saved / "expected.json").read_text())["trained"], abs=1e-4)
    with pytest.raises(RuntimeError, match="crash"):  # so the end is reached from a checkpoint that was written anew
        fit(CheckpointCallback(shutil.copytree(saved / "run", "run"), 4), Fail(5))
    assert fit(CheckpointCallback("run", 4), Fail(4)) == expected
    assert fit() != expected


def test_a_file_from_learn_save_opens():
    assert fixture_learner().load("trained").validate()[0] == pytest.approx(EXPECTED["trained"], abs=1e-4)


LEARNERS = FIXTURES.with_name("format-1-learners")
STORED = json.loads((LEARNERS / "expected.json").read_text())
KINDS = {
    "plain": ("base", {}, {}),
    "by_line": ("base", {"by_line": True}, {"accum_steps": 2}),
    "gru": ("gru", {}, {"sampled_softmax": True}),
    "lora": ("base", {}, {"lora": 2}),
    "mid_fit": ("base", {}, {}),
}
PREFIXES = [EXPECTED["text"][:n] for n in range(1, len(EXPECTED["text"]), 4)]


@pytest.fixture
def stored_loaders():
    "Makes the loaders that the stored learners had, with their models where they then were."
    shutil.copytree(FIXTURES / "gpt2", "base")
    shutil.copytree(FIXTURES / "gru", "gru")

    def make(kind):
        base, options, _ = KINDS[kind]
        shared = {"bs": 2, "seq_len": 8, "seed": 0, "device": "cpu"}
        return CausalLMDataLoaders.from_texts(PREFIXES, base, [EXPECTED["text"]], **shared, **options)

    return make


@pytest.mark.parametrize("kind", ["plain", "by_line", "gru", "lora"])
def test_each_kind_of_learn_save_opens_with_its_optimizer(stored_loaders, kind):
    base, _, options = KINDS[kind]
    learn = causal_lm_learner(stored_loaders(kind), base, path=LEARNERS, model_dir=".", **options).load(kind)
    assert learn.validate()[0] == pytest.approx(STORED[kind]["loss"], abs=1e-5)
    if "trained on" in STORED[kind]:
        learn.fit_steps(3, 1e-2, moms=(0.95, 0.85, 0.95))  # which a rate brought with it then
        assert learn.validate()[0] == pytest.approx(STORED[kind]["trained on"], abs=1e-4)


@pytest.mark.filterwarnings("ignore:load_learner")
@pytest.mark.skipif(
    STORED["versions"] != {"fastai": fastai.__version__, "transformers": transformers.__version__},
    reason=f"an export needs the libraries that wrote it: {STORED['versions']}",
)
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_export_opens_and_works(stored_loaders, kind):
    learn = fastai.text.all.load_learner(LEARNERS / f"{kind}.pkl")
    assert learn.generate("the", 12, 0) == STORED[kind]["greedy"]
    learn.dls = stored_loaders(kind)
    assert learn.validate()[0] == pytest.approx(STORED[kind]["loss"], abs=1e-5)
    learn.fit_steps(2)
    assert load_lm(learn.save_pretrained("out")).generate("the", 12, 0) == learn.generate("the", 12, 0)


def test_an_adapter_folder_opens(stored_loaders):
    learn = causal_lm_learner(stored_loaders("lora"), LEARNERS / "adapter")
    assert learn.validate()[0] == pytest.approx(STORED["lora"]["loss"], abs=1e-5)


def test_token_packs_are_used_as_they_are(stored_loaders):
    cache = shutil.copytree(LEARNERS / "cache", Path("cache"))
    before = sorted(cache.rglob("*.pack"))
    dls = stored_loaders("plain")
    assert texts(dls.train) == PREFIXES
    assert sorted(cache.rglob("*.pack")) == before


def test_what_a_release_noted_in_a_pack_is_still_reported(tok, monkeypatch, capsys):
    noted = {
        "empty documents": 2,
        "unknown tokens": 3,
        "broken rows": 4,
        "title rows above a header": 5,
        "hint: Go.": 1,
    }
    with monkeypatch.context() as patch, pytest.warns(FastlmWarning):
        patch.setattr(CorpusNotes, "to_dict", lambda _: noted)
        CausalLMDataLoaders.from_texts([*LINES, ""], tok, LINES[:2])
    capsys.readouterr()
    with pytest.warns(FastlmWarning, match="4 broken rows. They were left out"):
        dls = CausalLMDataLoaders.from_texts([*LINES, ""], tok, LINES[:2])
    assert "fastlm: Go." in capsys.readouterr().err
    assert dls.train_ds.stream.origin.notes[Fact.UNKNOWN_TOKENS] == 3
    assert describe(dls.train_ds.stream, 1, 1).skipped == {
        "empty documents": 2,
        "broken rows": 4,
        "title rows above a header": 5,
    }


def exported_paths(export="export.pkl"):
    with zipfile.ZipFile(export) as archive:
        data = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    return {
        arg.replace(" ", ".")
        for op, arg, _ in pickletools.genops(data)
        if op.name == "GLOBAL" and arg.startswith("fastlm")
    }


class Exporter(fastai.text.all.Callback):
    order = 60  # after the recorder

    def after_epoch(self):
        self.learn.export()


@pytest.mark.filterwarnings("ignore:load_learner")
@pytest.mark.parametrize(
    "name, options", [("gru", {"sampled_softmax": True}), ("gpt2", {"settings": {"resid_pdrop": 0.1}})]
)
def test_an_export_names_one_function_of_ours_also_during_a_fit(tok, name, options):
    cbs = [CheckpointCallback("run", 7), SampleCallback("a", 99, top_k=3)]
    learn = learner(loaders(tok, device="cpu"), name, cbs=cbs, lr=3e-3, accum_steps=2, **options)
    learn.note = "mine"
    learn.fit(1, cbs=Exporter())
    assert exported_paths() == {"fastlm._exported"}
    loaded = fastai.text.all.load_learner("export.pkl")
    assert (loaded.note, loaded.lr, loaded.accum_steps, loaded.checkpoint.every_steps) == ("mine", 3e-3, 2, 7)
    assert loaded.sample.options["top_k"] == 3
    assert loaded.recorder.values == learn.recorder.values
    assert loaded.score("the cat").total == pytest.approx(learn.score("the cat").total)
    assert (loaded.objective.sampler is None) == (name == "gpt2")


@pytest.mark.filterwarnings("ignore:load_learner")
def test_an_export_keeps_a_users_objective_and_metrics(tok):
    pairs = [{"prompt": line[:9], "chosen": "cat", "rejected": "owl"} for line in LINES[:9]]
    dls = CausalLMDataLoaders.from_preferences(pairs, tok)
    learn = learner(dls, objective=SimPO(beta=3.0), metrics=Graded(exact_match, choices=["cat", "owl"]))
    learn.export()
    assert exported_paths() == {"fastlm._exported"}
    loaded = fastai.text.all.load_learner("export.pkl")
    loaded.dls = dls
    assert loaded.validate() == learn.validate()


@pytest.mark.parametrize("export", sorted(FIXTURES.parent.rglob("*.pkl")), ids=lambda path: path.parent.name)
def test_every_path_of_an_old_export_answers(export):
    "Unlike the exports themselves, their names can be tried under any fastai and transformers."
    paths = exported_paths(export)
    assert paths
    for path in paths:
        module, _, name = path.rpartition(".")
        assert pickle.loads(f"c{module}\n{name}\n.".encode()).__name__ == name


def test_a_path_that_no_release_had_does_not_answer():
    with pytest.raises(AttributeError, match="Rows"):
        pickle.loads(b"cfastlm._store\nRows\n.")


@pytest.mark.filterwarnings("ignore:load_learner")
@pytest.mark.skipif(STORED["versions"] != released_runs.VERSIONS, reason="an export needs the libraries that wrote it")
@pytest.mark.parametrize(
    "export", sorted(FIXTURES.parent.glob("format-?-runs/*/export.pkl")), ids=lambda path: path.parent.name
)
def test_an_export_of_each_way_to_learn_opens_and_trains_on(export):
    name = export.parent.name
    if name == "grpo" and sys.version_info[:2] != (3, 11):
        pytest.skip("its reward is Python 3.11's bytecode")
    expected = stored_run(export.parent.parent.name, name)
    learn = fastai.text.all.load_learner(export)
    assert learn.generate("the", 12, 0) == expected["greedy"]
    learn.dls = released_runs.loaders(name)
    assert learn.validate()[0] == pytest.approx(expected["loss"], abs=1e-5)
    learn.fit_steps(1)
    settings = learn.lm.card_facts.settings
    assert (learn.lm.training.n_steps, settings["replay"], settings["sampled_softmax"]) == (
        27,  # the base had 20
        "replay" in name,
        "sampled" in name,
    )


def test_public_names_load_and_shadow_none_of_fastais():
    assert all(getattr(fastlm, name).__doc__ for name in fastlm.__all__) and not set(fastlm.__all__) & set(
        dir(fastai.text.all)
    )


LATER = FIXTURES.with_name("format-2")


RUNS = [(path.parent.name, path.name) for path in sorted(FIXTURES.parent.glob("format-?-runs/*")) if path.is_dir()]


def stored_run(folder, name):
    "What the release's unbroken run gave. Its checkpoint is copied to `run`."
    released_runs.copy_models()
    shutil.copytree(FIXTURES.with_name(folder) / name, "run", ignore=shutil.ignore_patterns("model"))
    return json.loads((FIXTURES.with_name(folder) / "expected.json").read_text())[name]


RUNS.remove(("format-4-runs", "by_itself"))  # whose rules have changed


def test_a_released_fine_tune_goes_on_with_its_steps_and_its_best_weights(capsys):
    stored_run("format-4-runs", "by_itself")
    saved = read_state(next(Path("run").iterdir()))["callbacks"]["best_weights"]
    learn = released_runs.learner("by_itself")
    with pytest.raises(RuntimeError, match="crash"):
        released_runs.fit("by_itself", learn, CheckpointCallback("run", 1), Fail(0))
    said = capsys.readouterr().err
    assert "at step 3 of 260" in said
    assert "afresh" not in said
    assert learn.validate()[0] == pytest.approx(saved["best"]["valid_loss"])
    with pytest.raises(RuntimeError, match="crash"):  # so the end is reached from a checkpoint of today's format
        released_runs.fit("by_itself", released_runs.learner("by_itself"), CheckpointCallback("run", 1), Fail(1))
    learn = released_runs.learner("by_itself")
    released_runs.fit("by_itself", learn, CheckpointCallback("run", 1))
    assert [row["step"] for row in learn.recorder.rows] == [2, 4, 6, 8]
    assert learn.validate()[0] <= saved["best"]["valid_loss"] + 1e-6


@pytest.mark.parametrize("folder, name", RUNS)
def test_a_released_run_ends_as_it_would_have(folder, name, capsys):
    if name == "grpo" and sys.version_info[:2] != (3, 11):
        pytest.skip("a reward is known by its bytecode, which was Python 3.11's")
    expected = stored_run(folder, name)
    with pytest.raises(RuntimeError, match="crash"):  # so the end is reached from a checkpoint of today's format
        released_runs.fit(name, released_runs.learner(name), CheckpointCallback("run", 1), Fail(1))
    said = capsys.readouterr().err
    assert "at step 3 of" in said
    assert folder != "format-4-runs" or "afresh" not in said  # from then on, callbacks had their states
    if folder < "format-3-runs" and name not in ("typed_rate", "lora"):  # whose rates are those of today
        assert "An earlier fastlm began this run, so it goes on with its rate of" in said
    learn = released_runs.learner(name)
    released_runs.fit(name, learn, CheckpointCallback("run", 1))
    assert learn.validate()[0] == pytest.approx(expected["loss"], abs=2e-5)


@pytest.mark.parametrize("folder", ["format-1-runs", "format-3-runs"])
def test_a_released_run_is_refused_at_twice_its_rate(folder):
    stored_run(folder, "typed_rate")
    with pytest.raises(ValueError, match="schedule of lr"):
        released_runs.learner("typed_rate").fit_steps(6, 2e-2, cbs=CheckpointCallback("run"))


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the reward was Python 3.11's bytecode")
@pytest.mark.parametrize("folder", ["format-3-runs", "format-4-runs"])
def test_a_released_run_is_refused_under_an_edited_reward(folder):
    def has_t(answer, reference):
        return answer.count("t") / 5

    stored_run(folder, "grpo")
    learn = released_runs.learner("grpo")
    learn.objective.reward = has_t
    with pytest.raises(ValueError, match="differs in objective"):
        released_runs.fit("grpo", learn, CheckpointCallback("run"))


@pytest.mark.parametrize("folder, is_said", [("format-1-runs", True), ("format-4-runs", False)])
def test_what_a_release_did_not_record_is_said(folder, is_said, capsys):
    stored_run(folder, "fine_tune")
    released_runs.fit("fine_tune", released_runs.learner("fine_tune"), CheckpointCallback("run"))
    assert ("did not record its starting weights, validation text" in capsys.readouterr().err) == is_said


def test_a_released_run_of_the_command_ends_on_the_best_weights_that_it_had(capsys):
    shutil.copytree(FIXTURES.with_name("command-4"), ".", dirs_exist_ok=True)
    assert released_command.train("out") == 0
    said = capsys.readouterr().err
    assert "at step 7 of 12" in said
    assert "Kept the weights of step 4 of 12" in said
    expected = json.loads(Path("expected.json").read_text())["loss"]
    assert load_lm("out").evaluate(released_command.VALID).loss == pytest.approx(expected, abs=1e-5)


@pytest.mark.filterwarnings("ignore:load_learner")
def test_files_of_format_2_open():
    stored = json.loads((LATER / "expected.json").read_text())

    def make():
        dls = CausalLMDataLoaders.from_preferences(
            stored["pairs"],
            FIXTURES / "gpt2",
            stored["pairs"],
            chat_template=False,
            bs=2,
            seed=0,
            device="cpu",
            cache_dir="cache",
        )
        return causal_lm_learner(dls, FIXTURES / "gpt2", path=LATER, model_dir=".")

    shutil.copytree(LATER / "cache", "cache")
    resumed = make()
    old = [Pack(path).tokens.tolist() for path in (LATER / "cache").rglob("*.pack")]
    assert resumed.dls.train_ds.stream.read(0, 999).tolist() in old  # read again under today's rules, to the same
    resumed.fit_steps(4, 1e-2, cbs=[CheckpointCallback(shutil.copytree(LATER / "run", "run")), Fail(2)])
    for learn in (resumed, make().load("trained")):
        assert learn.validate()[0] == pytest.approx(stored["loss"], abs=1e-4)
    opened = [load_lm(LATER / "model"), load_lm("run")]
    if stored["versions"] == {"fastai": fastai.__version__, "transformers": transformers.__version__}:
        opened.append(fastai.text.all.load_learner(LATER / "export.pkl"))
    assert {lm.chat("the", temperature=0, max_new_tokens=5) for lm in opened} == {stored["answer"]}


def columns_learner(folder, rows):
    columns = {"user_col": "text", "assistant_col": "label", "chat_template": False}
    dls = CausalLMDataLoaders.from_chats(rows, FIXTURES / "gpt2", rows, bs=2, seed=0, device="cpu", **columns)
    return causal_lm_learner(dls, FIXTURES / "gpt2", path=folder, model_dir=".")


@pytest.mark.filterwarnings("ignore:load_learner")
@pytest.mark.parametrize("written_with", ["format-3", "format-4"])
def test_files_of_a_model_with_columns_open(written_with):
    folder = FIXTURES.with_name(written_with)
    stored = json.loads((folder / "expected.json").read_text())
    resumed = columns_learner(folder, stored["rows"])
    resumed.fit_steps(4, 1e-2, cbs=[CheckpointCallback(shutil.copytree(folder / "run", "run")), Fail(2)])
    for learn in (resumed, columns_learner(folder, stored["rows"]).load("trained")):
        assert learn.validate()[0] == pytest.approx(stored["loss"], abs=1e-4)
    opened = [load_lm(folder / "model"), load_lm("run")]
    if stored["versions"] == {"fastai": fastai.__version__, "transformers": transformers.__version__}:
        opened.append(fastai.text.all.load_learner(folder / "export.pkl"))
    for lm in opened:  # each knows the columns of training
        assert lm.evaluate(stored["rows"]).loss == pytest.approx(stored["loss"], abs=1e-4)


@pytest.mark.parametrize("written_with", ["format-2", "format-3", "format-4"])
def test_a_stored_gguf_file_opens(written_with):
    folder = FIXTURES.with_name(written_with)
    stored = json.loads((folder / "gguf.json").read_text())
    assert load_lm(folder / "model.gguf").evaluate(stored["text"]).loss == pytest.approx(stored["loss"], abs=1e-4)


@pytest.mark.parametrize("name", ["split_rows", "split_texts"])
def test_a_released_model_keeps_the_split_that_it_was_trained_with(name, capsys):
    expected = stored_run("format-3-runs", name)
    dls = released_runs.loaders(name)
    todays = tokens(dls.valid)
    learn = causal_lm_learner(dls, FIXTURES.with_name("format-3-runs") / name / "model")
    assert learn.validate()[0] == pytest.approx(expected["loss"], abs=1e-5)
    assert tokens(dls.valid) != todays
    assert capsys.readouterr().err.count("these loaders now have that split") == 1


def test_an_earlier_split_is_looked_for_when_loaders_are_given_and_not_at_each_fit(dls):
    with patch("fastlm.train.learner.keep_earlier_split") as looked:
        learn = learner(dls)
        learn.fit_steps(1)
        learn.validate()
        assert looked.call_count == 1
        learn.dls = dls
        assert looked.call_count == 2


@pytest.fixture(params=["labeller-4", "labeller-5", "labeller-6", "labeller-7"])
def labeller(request):
    "What a release's labeller gave. Its files are copied to the working folder."
    shutil.copytree(FIXTURES.with_name(request.param), ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.filterwarnings("ignore:load_learner")
def test_a_stored_labeller_opens_with_its_labels(labeller):
    learn = released_labellers.learner(released_labellers.as_labels(), model_dir=".")
    opened = [load_lm("model"), load_lm("model.gguf"), learn.load("trained").lm]
    if labeller["versions"] == released_runs.VERSIONS:
        opened.append(fastai.text.all.load_learner("export.pkl").lm)
    for lm in opened:
        assert lm.labels == released_labellers.LABELS
        assert lm.answer(labeller["valid"]) == labeller["answers"]
        assert lm.grade(released_labellers.ROWS).n_invented == 0
    assert load_lm("run").labels == released_labellers.LABELS


@pytest.mark.parametrize("loaders", [released_labellers.as_chats, released_labellers.as_labels])
def test_a_stored_labeller_keeps_its_split_and_its_run_ends_as_it_would_have(labeller, loaders):
    assert causal_lm_learner(loaders(), "model").grade().table.prompt.tolist() == labeller["valid"]
    learn = released_labellers.learner(loaders())
    learn.fit_steps(6, 1e-2, cbs=[CheckpointCallback("run"), Fail(3)])
    assert learn.validate()[0] == pytest.approx(labeller["loss"], abs=2e-5)


def test_a_run_of_0_2_0_keeps_its_labels_when_the_same_program_resumes_it():
    shutil.copytree(FIXTURES.with_name("labeller-4"), ".", dirs_exist_ok=True)
    learn = released_labellers.learner(released_labellers.as_chats())
    learn.fit_steps(6, 1e-2, cbs=CheckpointCallback("run"))
    assert learn.lm.labels == released_labellers.LABELS


def test_a_stored_labellers_answers_and_grammar_are_still_known_as_ours(labeller, capsys):
    assert main(["answer", "model", "new.csv", "--out", "done.csv"]) == 0
    assert "has 2 of 2 rows already" in capsys.readouterr().err
    load_lm("model").save_gguf("model.gguf")
    assert [path.name for path in Path().glob("*.gbnf")] == ["model.gbnf"]
