import multiprocessing
import os
import signal
from functools import lru_cache, partial
from pathlib import Path
from types import ModuleType

import pytest
import safetensors.torch
import torch
from fastai.learner import load_learner
from fastai.text.all import Adam, Callback, CSVLogger, EarlyStoppingCallback, SaveModelCallback
from helpers import LINES, Fail, learner, loaders, same, weights

from fastlm import GRPO, CausalLMDataLoaders, CheckpointCallback, causal_lm_learner, train_tokenizer
from fastlm.runtime.messages import FastlmWarning
from fastlm.saving.states import read_state, write_state

FITS = {
    "one_cycle": lambda learn: learn.fit_one_cycle(3, slice(1e-3, 1e-2)),
    "fine_tune": lambda learn: learn.fine_tune(2, 1e-2),
    "flat_cos": lambda learn: learn.fit_flat_cos(3),
    "sgdr": lambda learn: learn.fit_sgdr(2, 1),
    "steps": lambda learn: learn.fit_steps(12, valid_every=5),
    "fp16": lambda learn: learn.to_fp16(force=True, growth_interval=2).fit(3),
}


def script(tok, fit="one_cycle", *cbs, folder="run", every=3, **options):
    learn = learner(
        loaders(tok, by_line=True, bs=8),
        settings={"n_layer": 2, "resid_pdrop": 0.1, "attn_pdrop": 0.1},
        accum_steps=2,
        path=folder,
        cbs=[CheckpointCallback(folder, every), *cbs],
        **options,
    )
    FITS[fit](learn)
    return learn


def history(learn):
    return (
        [float(loss) for loss in learn.recorder.losses],
        learn.recorder.lrs,
        [list(row) for row in learn.recorder.values],
    )


@pytest.mark.parametrize(
    ("fit", "options"), [*((fit, {}) for fit in FITS), ("one_cycle", {"opt_func": Adam}), ("one_cycle", {"lora": 2})]
)
def test_resuming_is_exact_after_several_crashes(tok, fit, options, capsys):
    straight = script(tok, fit, folder="straight", **options)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="crash"):
            script(tok, fit, Fail(4 + _), **options)
    resumed = script(tok, fit, counter := Fail(99), **options)
    assert same(weights(straight), weights(resumed)) and history(straight) == history(resumed) and counter.n_seen <= 6
    assert (
        same(weights(straight), weights(script(tok, fit, Fail(0), **options)))
        and "already finished" in capsys.readouterr().err
    )
    assert len(list(Path("run").glob("checkpoint-*"))) == 2


def test_trackers_and_the_log_carry_over(tok):
    def run(folder, *cbs):
        Path(folder).mkdir(exist_ok=True)
        learn = learner(loaders(tok, bs=8), path=folder)
        learn.fit(
            9,
            cbs=[
                CheckpointCallback(folder, 1),
                EarlyStoppingCallback(min_delta=9, patience=3),
                SaveModelCallback(min_delta=9),
                CSVLogger(),
                *cbs,
            ],
        )
        return weights(learn), [line.rsplit(",", 1)[0] for line in Path(folder, "history.csv").read_text().splitlines()]

    straight = run("straight")
    with pytest.raises(RuntimeError):
        run("run", Fail(7))
    for _ in range(2):
        resumed = run("run")
        assert same(straight[0], resumed[0]) and straight[1] == resumed[1] and len(resumed[1]) == 5


def _killed(tok, number, step):
    def send(cb):
        if cb.train_iter == step:
            os.kill(os.getpid(), number)

    def half_write(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        os.kill(os.getpid(), number)

    if step is None:
        safetensors.torch.save_file = half_write
    script(tok, "one_cycle", Callback(before_step=send))


def test_real_signals(tok, capsys):
    handler = signal.getsignal(signal.SIGINT)  # not the default one in a background job
    straight = script(tok, folder="straight")
    for number, step, status in [
        (signal.SIGKILL, 4, -9),
        (signal.SIGKILL, None, -9),
        (signal.SIGINT, 6, 1),
        (signal.SIGTERM, 9, 143),
    ]:
        (child := multiprocessing.get_context("fork").Process(target=_killed, args=(tok, number, step))).start()
        child.join(60)
        assert child.exitcode == status
    assert same(weights(straight), weights(script(tok))) and "at step 10 of 12" in capsys.readouterr().err
    assert signal.getsignal(signal.SIGINT) is handler and len(os.listdir("run")) == 2


def test_an_interrupted_learner_goes_on_by_itself(tok):
    straight, learn = (learner(loaders(tok), settings={"resid_pdrop": 0.1}) for _ in range(2))
    torch.manual_seed(1)
    straight.fit_steps(9)
    torch.manual_seed(1)
    with pytest.raises(KeyboardInterrupt):
        learn.fit_steps(9, cbs=[CheckpointCallback("run"), Fail(5, KeyboardInterrupt())])
    learn.fit_steps(9, cbs=[CheckpointCallback("run"), Fail(4)])
    assert same(weights(straight), weights(learn))


def test_damage_and_a_full_disk_never_cost_the_last_good_checkpoint(tok, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    with pytest.raises(RuntimeError):
        script(tok, "one_cycle", Fail(7))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space.*untouched"):
        patch.setattr(os, "fsync", full)
        script(tok)
    newest = max(Path("run").iterdir())
    newest.write_bytes(newest.read_bytes()[:-4] + b"oops")
    with pytest.warns(FastlmWarning, match="damaged"):
        resumed = script(tok)
    assert same(weights(resumed), weights(script(tok, folder="straight")))


def test_another_run_is_refused_by_name_and_a_restart_keeps_the_old_files(tok, dls):
    learner(dls).fit_steps(3, 1e-3, cbs=CheckpointCallback("run"))
    other_text = CausalLMDataLoaders.from_texts(LINES[:59], tok, LINES[60:], bs=4, seq_len=32, seed=0)
    for learn, steps, rate, what in [
        (learner(loaders(train_tokenizer(LINES, 290))), 3, 1e-3, "tokenizer.*vocabulary size.*300.*290"),
        (learner(dls, settings={"n_layer": 2}), 3, 1e-3, "model shape"),
        (learner(other_text), 3, 1e-3, "corpus"),
        (learner(dls), 4, 1e-3, "schedule's steps"),
        (learner(dls), 3, 2e-3, "schedule of lr"),
        (learner(loaders(tok, bs=2)), 3, 1e-3, "bs"),
    ]:
        with pytest.raises(ValueError, match=what):
            learn.fit_steps(steps, rate, cbs=CheckpointCallback("run"))
    learner(dls).fit_steps(4, cbs=CheckpointCallback("run", resume=False))
    assert len(list(Path("run").rglob("checkpoint-*"))) == 2


def test_validation_and_lr_find_are_not_runs(dls):
    learn = learner(dls, cbs=CheckpointCallback("run", 1))
    learn.validate(), learn.get_preds(), learn.lr_find(num_it=20, show_plot=False)
    assert not Path("run").exists()


@pytest.mark.parametrize("first, second", [(1e-3, 2e-3), (1e-4, None), (1e-4, 2e-4)])
def test_a_run_at_another_rate_is_refused(dls, first, second):
    learner(dls).save_pretrained("base")
    with pytest.raises(RuntimeError, match="crash"):
        causal_lm_learner(dls, "base").fit_one_cycle(2, first, cbs=[CheckpointCallback("run", 1), Fail(1)])
    with pytest.raises(ValueError, match="schedule of lr"):
        causal_lm_learner(dls, "base").fit_one_cycle(2, second, cbs=CheckpointCallback("run", 1))


def closure(length):
    return lambda answer, reference: len(answer) % length


def global_of_a_helper(length):
    space = {"__name__": "script", "LIMITS": {"length": length}}
    exec("def helper(text): return len(text) % LIMITS['length']", space)
    exec("def reward(answer, reference): return [helper(text) for text in [answer]][0]", space)
    return space["reward"]


class Rewarder:
    def __init__(self, given):
        self.length, self.calls = given, []

    def score(self, answer, reference):
        self.calls.append(answer)
        return len(answer) % self.length


def fit_to(tok, reward):
    dls = CausalLMDataLoaders.from_prompts(["a", "the"], tok, valid_pct=0, chat_template=False, seed=0)
    learner(dls, objective=GRPO(reward, max_new_tokens=3)).fit(1, cbs=CheckpointCallback("run"))


def class_attribute(length):
    return type("Limited", (), {"length": length, "__call__": lambda self, answer, _: len(answer) % self.length})()


class Private:
    def __init__(self, given):
        self._length = given

    def __call__(self, answer, reference):
        self.last = answer
        return self._remainder(answer)

    def _remainder(self, answer):
        return len(answer) % self._length


def in_a_module(length):
    settings = ModuleType("settings")
    settings.length = length
    return lambda answer, reference: len(answer) % settings.length


def in_a_list_of_checks(length):
    checks = [closure(length)]
    return lambda answer, reference: sum(check(answer, reference) for check in checks)


def behind_a_cache(length):
    cached = lru_cache(closure(length))
    return lambda answer, reference: cached(answer, reference)


def in_a_partial(length):
    remainder = partial(lambda text, length: len(text) % length, length=length)
    return lambda answer, reference: remainder(answer)


@pytest.mark.parametrize(
    "make",
    [
        closure,
        global_of_a_helper,
        lambda length: Rewarder(length).score,
        class_attribute,
        Private,
        in_a_module,
        in_a_list_of_checks,
        behind_a_cache,
        in_a_partial,
    ],
)
def test_a_reward_that_reads_other_values_is_another_run(tok, make, capsys):
    reward = make(2)
    for same_reward in (reward, reward, make(2)):  # what a reward notes of its own calls does not count
        fit_to(tok, same_reward)
    assert capsys.readouterr().err.count("had already finished") == 2
    with pytest.raises(ValueError, match=r"differs in objective\.reward\..*(length|LIMITS)"):
        fit_to(tok, make(20))


def reward_of(body):
    space = {"__name__": "script"}
    exec(f"def reward(answer, reference):\n    {body}", space)
    return space["reward"]


REWARD = "return sum(word in answer for word in ('a', b'b'.decode(), '/x/c')) + 1"


@pytest.mark.parametrize(
    "old, new", [(" in answer", " not in answer"), ("'a'", "'e'"), ("b'b'", "b'e'"), ("/x/", "/y/"), ("+ 1", "- 1")]
)
def test_an_edited_reward_is_another_run(tok, old, new):
    fit_to(tok, reward_of(REWARD))
    with pytest.raises(ValueError, match="differs in objective"):
        fit_to(tok, reward_of(REWARD.replace(old, new)))


@pytest.mark.parametrize(
    "body", [f"'Count the words.'\n    {REWARD}", f"# a comment\n\n    {REWARD}", REWARD.replace("word", "each")]
)
def test_a_reward_that_only_reads_better_is_the_same_run(tok, body, capsys):
    fit_to(tok, reward_of(REWARD))
    fit_to(tok, reward_of(body))
    assert "had already finished" in capsys.readouterr().err


class Sums(Callback):
    "Keeps a running sum of the head, which shares its memory with the model at first."

    order = 200

    def __init__(self, factor):
        self.factor = factor

    def before_fit(self):
        self.total = self.weight = self.learn.lm.model.lm_head.weight.detach()
        self.marks = {}

    def after_batch(self):
        if self.training:
            self.total = self.total + self.factor * self.weight
            self.marks[self.epoch, self.train_iter] = "seen"

    def state_dict(self):
        return {"total": self.total, "weight": self.weight, "marks": self.marks}

    def load_state_dict(self, state):
        self.total, self.marks = state["total"], state["marks"]


def test_a_users_callbacks_resume_with_their_states(tok):
    straight, resumed = [Sums(1), Sums(2)], [Sums(1), Sums(2)]
    script(tok, "steps", *straight, folder="straight")
    with pytest.raises(RuntimeError, match="crash"):
        script(tok, "steps", Sums(1), Sums(2), Fail(7))
    script(tok, "steps", *resumed, Fail(6))
    for unbroken, again in zip(straight, resumed):
        assert torch.equal(unbroken.total, again.total)
        assert unbroken.marks == again.marks


def test_a_state_is_never_passed_over_in_silence(tok, capsys):
    with pytest.raises(RuntimeError, match="crash"):
        script(tok, "steps", EarlyStoppingCallback(patience=9), Fail(4))
    with pytest.raises(RuntimeError, match="crash"):
        script(tok, "steps", Sums(1), SaveModelCallback(), Fail(4))
    said = capsys.readouterr().err
    assert "no state for sums, SaveModelCallback.valid_loss" in said
    assert "goes on without EarlyStoppingCallback.valid_loss" in said
    with pytest.raises(ValueError, match="state of the callback sums, which this fit lacks"):
        script(tok, "steps")


def test_a_state_that_cannot_be_stored_is_refused_before_the_first_step(tok):
    class HoldsAFile(Sums):
        def state_dict(self):
            return {"log": Path("log.txt")}

    with pytest.raises(ValueError, match="state of HoldsAFile cannot go into a checkpoint"):
        script(tok, "steps", HoldsAFile(1), Fail(0))


def test_a_checkpoints_keys_are_identifiers_and_a_missing_one_is_a_difference(tok):
    with pytest.raises(RuntimeError, match="crash"):
        script(tok, "fine_tune", EarlyStoppingCallback(patience=9), Fail(4))
    path = max(Path("run").glob("checkpoint-*"))
    state = read_state(path)
    keys = [*state, *state["identity"], *state["callbacks"]]
    keys += [key for fit in state["fits"] for key in [*fit, *fit["schedule"], *fit["trackers"]]]
    assert [key for key in keys if not all(map(str.isidentifier, key.split(".")))] == []
    del state["fits"][0]["schedule"]["seed"]
    write_state(path, state)
    with pytest.raises(ValueError, match=r"seed \(saved: absent; now: 0\)"):
        script(tok, "fine_tune")


def test_a_resumed_run_replays_the_rows_that_it_began_with(dls, monkeypatch):
    learner(dls).save_pretrained("base")

    def fit(*cbs):
        torch.manual_seed(0)
        learn = causal_lm_learner(loaders(dls.tokenizer), "base", replay=True)
        learn.fit_steps(4, 1e-2, cbs=list(cbs))
        return weights(learn)

    whole = fit()
    with pytest.raises(RuntimeError, match="crash"):
        fit(CheckpointCallback("run", 2), Fail(2))
    monkeypatch.setattr("fastlm.objectives.replay._SEED", 5)  # as when sampling ran out of memory
    assert same(fit(CheckpointCallback("run", 2)), whole)


@pytest.mark.filterwarnings("ignore:load_learner")
def test_an_export_does_not_replay_other_rows_in_place_of_its_texts(dls):
    learner(dls).save_pretrained("base")
    causal_lm_learner(dls, "base", replay=["the cat sat"]).export()
    learn = load_learner("export.pkl")
    learn.dls = dls
    with pytest.raises(ValueError, match="replay=texts"):
        learn.fit(1)
