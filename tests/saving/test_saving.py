"""A save touches only what is its own, survives a kill, and holds what was trained."""

import copy
import json
import os
import shutil
import stat
from itertools import count
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from fastai.text.all import EarlyStoppingCallback, GradientAccumulation, ReduceLROnPlateau, SaveModelCallback
from helpers import LINES, TEXT, Fail, Gradients, learner, loaders, plain_loss, same, tokens, weights, write
from huggingface_hub import ModelCard
from tokenizers import processors

from fastlm import (
    CausalLMDataLoaders,
    CheckpointCallback,
    cache_size,
    causal_lm_learner,
    clear_cache,
    load_lm,
    train_tokenizer,
)
from fastlm.saving.provenance import CardFacts, Training

FIXTURES = Path(__file__).parents[1] / "fixtures"


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def loss_of(lm):
    return lm.evaluate(LINES[60:]).loss


@pytest.fixture
def adapted(dls):
    learner(dls).save_pretrained("base")
    learn = causal_lm_learner(dls, "base", lora=2)
    learn.fit(1, 1e-2)
    return learn


def test_what_cannot_share_a_folder_is_refused_before_writing(adapted):
    write({"config.json": '{"port": 80}'}, "project")
    adapted.save_pretrained("adapter", adapter_only=True)
    for folder, adapter_only in [("base", True), ("project", True), ("project", False), ("adapter", False)]:
        before = contents(folder)
        with pytest.raises(FileExistsError, match="another folder"):
            adapted.save_pretrained(folder, adapter_only)
        assert contents(folder) == before


def test_other_files_stay_where_they_are(dls):
    mine = {name: b"mine" for name in ["pytorch_model_epoch3.bin", "vocab.json", ".saving-notes/a.txt", ".tmpNOTES1"]}
    learn, folder = learner(dls), write(mine, "out")
    for _ in range(2):
        learn.fit_steps(2, cbs=CheckpointCallback(folder, 1))
        learn.save_pretrained(folder)
        assert mine.items() <= contents(folder).items()
        (folder / "vocab.json").unlink(missing_ok=True)
        mine.pop("vocab.json", None)


def test_a_model_from_elsewhere_and_an_edited_file_are_set_aside(dls, capsys):
    learn = learner(dls)
    learner(dls, "llama").lm.model.save_pretrained("out")
    theirs = contents(write({"chat_template.jinja": "theirs"}, "out"))
    learn.save_pretrained("out")
    del theirs["generation_config.json"]  # the new one has the same bytes
    assert contents("out/earlier") == theirs
    assert "out/earlier" in capsys.readouterr().err
    assert load_lm("out").tokenizer.chat_template is None
    write({"generation_config.json": '{"top_k": 3}'}, "out")
    learn.save_pretrained("out")
    assert contents("out/earlier-2") == {"generation_config.json": b'{"top_k": 3}'}


def test_the_previous_models_files_go_with_it(tok, dls):
    learn = learner(dls)
    tok.chat_template = {"default": "one", "tools": "two"}
    learn.save_pretrained("out")
    tok.chat_template = None
    assert contents(learn.save_pretrained("out")) == contents(learn.save_pretrained("fresh/out"))


def test_clearing_the_cache_takes_only_packs(dls):
    (folder,) = Path("cache/tokens-v1").iterdir()
    mine = ["tokens-vault/keys/a.pack", "tokens-v1/notes/b.tmp", f"tokens-v1/{folder.name}/mine.pack"]
    write(dict.fromkeys(mine, "mine"), "cache")
    loaders(dls.tokenizer)
    clear_cache()
    assert cache_size() == 0
    assert sorted(name for name in contents("cache") if not name.startswith(f"tokens-v1/{folder.name}/lock")) == sorted(
        mine
    )


@pytest.mark.parametrize("first_format", [False, True])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_additions_to_the_card_survive(dls, first_format, newline):
    learn, card = learner(dls), Path("out/README.md")
    learn.fit(1)
    shutil.copytree(FIXTURES / "format-1/gpt2", "out") if first_format else learn.save_pretrained("out")
    text = card.read_text().replace("tags:", "license: mit\ntags:").replace("A causal language model", "Marlowe")
    text = (
        text.replace("## Settings", "Written in São Paulo.\n\n## Settings") + "| BLEU | 31.2 |\n\n## Thanks\n\nTo all."
    )
    card.write_text(text, encoding="utf-8", newline=newline)
    for _ in range(2):
        learn.fit(1)
        learn.save_pretrained("out")
        text = card.read_text(encoding="utf-8")
        for part in ("# Marlowe", "Written in São Paulo.", "| BLEU | 31.2 |", "To all.", "| perplexity |", "| steps |"):
            assert text.count(part) == 1
        assert f"| perplexity | {learn.final_record[-1]:.6g} |" in text
        assert "A causal language model" not in text
        assert ModelCard(text).data.license == "mit"


def test_a_reloaded_adapter_keeps_its_tables(adapted):
    shutil.copytree(FIXTURES / "format-1-learners/adapter", "old/adapter")
    shutil.copytree(FIXTURES / "format-1/gpt2", "old/base")
    adapted.save_pretrained("adapter", adapter_only=True)
    for folder in (Path("adapter"), Path("old/adapter").absolute()):
        tables = (folder / "README.md").read_text().partition("## Settings")[2]
        tables = tables.replace("| accuracy", "| token accuracy")
        lm = load_lm(folder)
        for out in (folder, folder.with_name("copy")):
            assert tables in (lm.save_pretrained(out, adapter_only=True) / "README.md").read_text()
        assert "perplexity" in tables
        shutil.rmtree("base", ignore_errors=True)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("ours", [True, False])
def test_a_kill_at_any_file_operation_leaves_the_old_model_or_the_new(tok, monkeypatch, ours):
    old = learner(loaders(train_tokenizer([TEXT], kind="char")), "llama", {"num_hidden_layers": 1}).lm
    new = learner(loaders(tok), settings={"n_layer": 1}).lm
    old.tokenizer.chat_template = "old"
    if not (old.save_pretrained("start") and ours):
        Path("start/.fastlm.json").unlink()
    expected, outcomes = {"old": pytest.approx(loss_of(old)), None: pytest.approx(loss_of(new))}, set()
    for survives in count():
        folder, calls = shutil.copytree("start", Path(f"out{survives}")), count()

        def dying(operation, calls=calls, survives=survives):
            def run(*args, **options):
                if str(args[0]).endswith(".lock") or next(calls) < survives:
                    return operation(*args, **options)
                raise Killed  # and so does everything after it, since a dead process cleans nothing up

            return run

        with monkeypatch.context() as patch:
            for name in ("replace", "rename", "unlink", "rmdir", "mkdir", "fsync"):
                patch.setattr(os, name, dying(getattr(os, name)))
            try:
                new.save_pretrained(folder)
                break
            except Killed:
                pass
        if (folder / "config.json").exists():  # or transformers refuses it
            plain = load_lm(hf.AutoModelForCausalLM.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder))
            assert loss_of(plain) == expected[plain.tokenizer.chat_template]
        lm = load_lm(shutil.copytree(folder, f"copy{survives}"))
        assert loss_of(lm) == expected[lm.tokenizer.chat_template]
        outcomes.add(lm.tokenizer.chat_template)
        new.save_pretrained(folder)
        assert not list(folder.glob(".saving-*"))
        assert ours or contents("start")["model.safetensors"] in contents(folder).values()
    assert outcomes == {"old", None}


def test_a_leftover_of_an_earlier_release_is_removed(dls):
    folder = write({".saving-x8k2_p0a/config.json": "{", ".saving-x8k2_p0a/.tmpAb3dEf": ""}, "out")
    assert not list(learner(dls).save_pretrained(folder).glob(".saving-*"))


@pytest.mark.parametrize("env", [{"RANK": "1"}, {"RANK": ""}, {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": ""}])
def test_a_stray_rank_changes_nothing(tok, monkeypatch, env):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    learn = learner(loaders(tok))
    learn.fit(1, cbs=CheckpointCallback("run"))
    learn.save("a"), learn.export(), learn.save_pretrained("out")
    assert all(map(os.path.exists, ["models/a.pth", "export.pkl", "out/model.safetensors"]))
    assert os.listdir("run")


@pytest.mark.skipif(os.name == "nt", reason="Windows has no umask")
@pytest.mark.parametrize("umask", [0o022, 0o077])
def test_every_file_follows_the_umask(adapted, umask):
    before = os.umask(umask)
    try:
        adapted.fit_steps(1, cbs=CheckpointCallback("new/run"))
        adapted.save_pretrained("new/merged"), adapted.save_pretrained("new/adapter", adapter_only=True)
    finally:
        os.umask(before)
    assert {stat.S_IMODE(Path("new", name).stat().st_mode) for name in contents("new")} == {0o666 & ~umask}


def test_an_adapter_finds_its_base_from_anywhere_and_after_a_move(adapted, monkeypatch, tmp_path):
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    adapted.save_pretrained("../adapter", adapter_only=True)
    assert json.loads(Path("../adapter/adapter_config.json").read_text())["base_model_name_or_path"] == str(
        tmp_path / "base"
    )
    assert loss_of(load_lm("../adapter")) == pytest.approx(loss_of(adapted.lm))
    for name in ("base", "adapter"):
        shutil.move(tmp_path / name, Path("moved", name))
    assert loss_of(load_lm("moved/adapter")) == pytest.approx(loss_of(adapted.lm))
    shutil.rmtree("moved/base")
    with pytest.raises(FileNotFoundError, match="needs its base"):
        load_lm("moved/adapter")


def test_an_adapter_refuses_a_changed_base_but_not_a_rounded_one(adapted):
    adapted.save_pretrained("adapter", adapter_only=True)
    assert loss_of(load_lm("adapter", dtype=torch.bfloat16)) == pytest.approx(loss_of(adapted.lm), abs=0.02)
    adapted.save_pretrained("base")
    with pytest.raises(ValueError, match="has changed"):
        load_lm("adapter")


def test_an_adapter_on_an_unsaved_fine_tune_is_refused(dls):
    first = causal_lm_learner(dls, learner(dls).save_pretrained("base"))
    first.fit(1)
    with pytest.raises(ValueError, match="trained further"):
        causal_lm_learner(dls, first.lm, lora=2).save_pretrained("adapter", adapter_only=True)


def test_the_model_inside_an_adapted_one_saves_what_it_computes(dls):
    lm = learner(dls).lm
    causal_lm_learner(dls, lm, lora=2).fit(1, 1e-2)
    assert loss_of(load_lm(lm.save_pretrained("out"))) == pytest.approx(loss_of(lm), abs=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["wte"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["c_attn"], "modules_to_save": ["lm_head", "ln_f"]},
        {"target_modules": ["c_fc"], "use_dora": True},
        {"target_modules": ["c_fc"], "bias": "all"},
    ],
)
@pytest.mark.parametrize("added", [[], ["cat"]])
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_any_adapter_is_saved_as_it_was_trained(tok, dls, options, added, monkeypatch):
    monkeypatch.setattr("fastlm.saving.states.GROUP_BYTES", 20_000)
    learner(dls).save_pretrained("base")
    tok.add_tokens([f" {word}." for word in added])
    learn = causal_lm_learner(loaders(tok), "base", lora=peft.LoraConfig(r=2, **options))
    learn.fit(2, 3e-2)
    before = weights(learn)
    for adapter_only in (False, True):
        saved = load_lm(learn.save_pretrained(f"out-{adapter_only}", adapter_only))
        assert loss_of(saved) == pytest.approx(loss_of(learn.lm), abs=1e-5)
    assert same(before, weights(learn))


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize("spare_rows", [0, 20])
def test_lora_learns_an_added_token(tok, dls, name, spare_rows):
    base = learner(dls, name, {"num_hidden_layers": 1, "initializer_range": 0.3})
    base.lm.model.resize_token_embeddings(300 + spare_rows, mean_resizing=False)
    base.save_pretrained("base")
    tok.add_tokens(["<sig>"])
    learn = causal_lm_learner(CausalLMDataLoaders.from_texts(["good day<sig>"] * 80, tok, by_line=True), "base", lora=4)
    learn.fit_steps(60, 5e-2)
    assert load_lm(learn.save_pretrained("adapter", adapter_only=True)).score("good day<sig>").logprobs[-1] > -0.3


def test_a_passed_lm_keeps_its_default_rate(dls):
    new = learner(dls)
    moved = causal_lm_learner(loaders(train_tokenizer([TEXT], kind="char")), new.save_pretrained("base"))
    for learn in (new, moved):
        assert causal_lm_learner(learn.dls, learn.lm).lr == learn.lr != causal_lm_learner(dls, "base").lr


def test_the_card_gives_the_accumulation_that_was_used(dls):
    learn = learner(dls)
    learn.fit(1, cbs=GradientAccumulation(12))
    assert "| accum_steps | 3 |" in (learn.save_pretrained("out") / "README.md").read_text()


def test_an_untidy_generation_config_is_saved_as_it_is(dls):
    learn = learner(dls)
    learn.lm.model.generation_config.temperature = 0.6
    assert load_lm(learn.save_pretrained("out")).model.generation_config.temperature == 0.6


@pytest.mark.parametrize("by_line", [False, True])
def test_a_marker_that_the_text_has_is_not_added_again(tok, by_line):
    tok.add_special_tokens({"bos_token": "<s>", "eos_token": "<|im_end|>"})
    tok.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 300)])
    typed = ["<s>one", "two<|im_end|>", "<|im_end|>", "<s>three<|im_end|>"]
    dls = CausalLMDataLoaders.from_texts(typed, tok, ["one", "two", "three"], by_line=by_line)
    assert tokens(dls.train) == tokens(dls.valid)
    lm = learner(dls).lm
    assert lm.score("<s>one").logprobs == lm.score("one").logprobs
    assert lm.generate("<s>one", 9, seed=0) == "<s>" + lm.generate("one", 9, seed=0)


def test_a_stored_pack_with_a_doubled_end_is_made_again():
    shutil.copytree(FIXTURES / "format-1-learners/cache", "cache")
    tok = hf.AutoTokenizer.from_pretrained(FIXTURES / "format-1/gpt2")
    tok.add_special_tokens({"eos_token": "<end>"})
    assert tokens(CausalLMDataLoaders.from_texts(["the cat<end>"], tok, ["the owl"]).train) == tok.encode(
        "the cat<end>"
    )


@pytest.mark.parametrize("by_line", [False, True])
def test_a_routers_balancing_loss_trains_and_is_not_reported(tok, by_line):
    settings = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    learn, seen = learner(loaders(tok, bs=99, by_line=by_line), "mixtral", settings), Gradients()
    model, (x, y) = copy.deepcopy(learn.lm.model), learn.dls.one_batch()
    model(input_ids=x, attention_mask=(y != -100).long(), labels=y, shift_labels=y).loss.backward()
    assert learn.validate()[0] == pytest.approx(plain_loss(model, learn.dls.valid)[0].item(), abs=1e-5)
    learn.fit(1, cbs=seen)
    torch.testing.assert_close(
        seen.kept[0], {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    )
    assert float(learn.recorder.losses[0]) == pytest.approx(plain_loss(model, [(x, y)])[0].item(), abs=1e-4)
    assert learn.generate("the", 3).startswith("the")


@pytest.mark.parametrize("monitor", ["perplexity", "accuracy", "valid_loss"])
def test_trackers_know_which_way_is_better(dls, monitor):
    learn = learner(dls)
    trackers = [kind(monitor, min_delta=1e-9) for kind in (SaveModelCallback, EarlyStoppingCallback, ReduceLROnPlateau)]
    learn.fit(2, 3e-3, cbs=trackers)
    figures = [row[learn.recorder.metric_names.index(monitor) - 1] for row in learn.recorder.values]
    assert [tracker.best for tracker in trackers] == [(max if monitor == "accuracy" else min)(figures)] * 3
    assert figures[0] != figures[1]


def test_ctrl_c_in_the_command_keeps_the_weights_so_far(dls, monkeypatch, capsys):
    from fastlm.cli.main import main

    write({"a.txt": TEXT})
    finished = contents(learner(dls).save_pretrained("out"))
    monkeypatch.setattr("fastlm.cli.training.SampleCallback", lambda *_: Fail(3, KeyboardInterrupt()))
    for kept in ("out-interrupted", "out-interrupted-2"):
        assert main("train corpus --model out --out out --overwrite --steps 9 --lr 1e-2 --sample a".split()) == 130
        assert kept in capsys.readouterr().err
        assert loss_of(load_lm(kept)) < loss_of(load_lm("out"))
    assert contents("out") == finished


MATRIX = [
    (name, lora, added)
    for name in ["gpt2", "llama", "phi", "gemma2", "mixtral", "qwen2_moe", "mamba", "gru"]
    for lora in [None, 2]
    for added in [False, True]
    if not (name == "gru" and lora)
]


@pytest.mark.parametrize(("name", "lora", "added"), MATRIX)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_the_learner_its_folder_and_plain_transformers_agree(name, lora, added):
    tok = train_tokenizer(["abcdefgh"], kind="char")
    layers = {"n_layers": 1} if name == "gru" else {"num_hidden_layers": 1}
    dls = CausalLMDataLoaders.from_texts(["abcdefgh"], tok, ["abc"])
    learner(dls, name, layers).save_pretrained("base")
    if added:
        tok.add_special_tokens({"eos_token": "<end>", "additional_special_tokens": ["<sep>"]})
    text = "abc<sep>deh" if added else "abcdeh"
    dls = CausalLMDataLoaders.from_texts([text] * 8, tok, [text], by_line=True)
    learn = causal_lm_learner(dls, "base", lora=lora)
    untrained = learn.validate()[0]
    learn.fit_steps(4, 2e-2)
    loss = learn.validate()[0]
    assert loss < untrained - 1e-3
    for adapter_only in [False, True] if lora else [False]:
        folder = learn.save_pretrained(f"out-{adapter_only}", adapter_only)
        plain = (peft.AutoPeftModelForCausalLM if adapter_only else hf.AutoModelForCausalLM).from_pretrained(folder)
        plain.generation_config = plain.base_model.generation_config = hf.GenerationConfig.from_pretrained(folder)
        assert tok.eos_token_id in np.ravel(plain.generation_config.eos_token_id)
        assert plain_loss(plain.eval(), dls.valid)[0].item() == pytest.approx(loss, abs=1e-5)
        prompt = hf.AutoTokenizer.from_pretrained(folder)("ab", return_tensors="pt")
        greedy = plain.generate(**prompt, max_new_tokens=6)[0]
        torch.manual_seed(0)  # among so few tokens, a sample soon meets an end
        sampled = plain.generate(**prompt, max_new_tokens=60, min_new_tokens=6, do_sample=True, top_k=0)[0]
        assert len(sampled) < 62
        for lm in (learn.lm, load_lm(folder)):
            assert lm.evaluate([text], by_line=True).loss == pytest.approx(loss, abs=1e-5)
            assert lm.generate("ab", 6, 0) == tok.decode(greedy, skip_special_tokens=True)
            assert lm.generate("ab", 60, 1.0, top_p=1, seed=0, min_new_tokens=6) == tok.decode(
                sampled, skip_special_tokens=True
            )


@pytest.mark.parametrize(
    ("stop", "wanted"), [(None, "abcde"), ("<sep>", "abc"), ("c<sep>d", "ab"), ("<new>", "abcde"), ("cd", "ab")]
)
def test_a_stop_string_may_be_made_of_any_tokens(stop, wanted):
    tok = train_tokenizer(["abcde"], kind="char")
    tok.add_special_tokens({"additional_special_tokens": ["<sep>", "<new>"]})
    lm, ids = learner(CausalLMDataLoaders.from_texts(["abc"], tok, ["a"])).lm, [*tok.encode("abc<sep>de"), 0]
    force = [lambda so_far, scores: scores + 99 * (torch.arange(len(tok)) == ids[so_far.shape[1]])]
    assert lm.generate("a", 20, 0, stop=stop, logits_processor=force) == wanted
    assert "".join(lm.stream("a", 20, 0, stop=stop, logits_processor=force)) == wanted


def test_a_model_names_its_parent_once_it_has_trained(dls):
    learner(dls).save_pretrained("first")
    second = causal_lm_learner(dls, "first")
    assert load_lm(second.save_pretrained("copy")).origin.parent is None
    second.fit_steps(2)
    third = causal_lm_learner(dls, second.save_pretrained("second"))
    third.fit_steps(3)
    opened = load_lm(load_lm(third.save_pretrained("third")).save_pretrained("third again"))
    assert (opened.origin.parent, opened.origin.from_scratch, opened.training.n_steps) == ("second", True, 5)
    assert load_lm(third.save_gguf("third.gguf")).origin.parent == ""  # a folder's name is not shipped


def test_the_cards_facts_steer_nothing(dls):
    learn = learner(dls)
    learn.fit_steps(2)
    learn.lm.card_facts = CardFacts(settings={"steps": 900, "replay": True}, validation={"loss": 0.0})
    opened = load_lm(learn.save_pretrained("model"))
    assert opened.training == Training(2, False, learn.recorder.rows[-1]["valid_loss"])
