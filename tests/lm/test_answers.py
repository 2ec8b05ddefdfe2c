"""Answers in bulk equal those one at a time, and grades say how many are right."""

import json
from pathlib import Path

import pandas as pd
import pydantic
import pytest
import torch
from fastai.text.all import SaveModelCallback, load_learner
from helpers import LINES, TEXT, Fail, config, learner, same, weights
from transformers import MptConfig

from fastlm import (
    CausalLM,
    CausalLMDataLoaders,
    CheckpointCallback,
    Graded,
    SampleCallback,
    exact_match,
    load_lm,
    same_json,
    same_number,
    token_f1,
    train_tokenizer,
)
from fastlm.cli.main import main
from fastlm.lm.constraints import JsonGrammar
from fastlm.lm.decoder import cache_limit
from fastlm.runtime.messages import FastlmWarning
from fastlm.tokens.prompts import PromptEncoder
from fastlm.tokens.templates import template_of
from fastlm.train.parts import needs_logits

cut_is_fine = pytest.mark.filterwarnings("ignore:.*were cut at")
QUESTIONS = [line[: 2 + i % 17] for i, line in enumerate(LINES[:14])]
TABLE = pd.DataFrame({"text": [f"{animal} {line[:6]}" for line in LINES[:30] for animal in ("cat", "dog", "owl")]})
TABLE["category"] = TABLE.text.str[:3].map({"cat": "it sat", "dog": "it ran", "owl": "sang"})


def random_lm(tok, name="llama"):
    settings = {} if name in ("gru", "bloom") else {"initializer_range": 0.4}
    return CausalLM(config(name, **settings), tok)


def classifier(tok, **options):
    dls = CausalLMDataLoaders.from_labels(TABLE, tok, valid_pct=0.2, seed=0)
    settings = {"n_layer": 1, "n_embd": 32, "n_positions": 128, "initializer_range": 0.2}
    return learner(dls, settings=settings, drop_mult=0, **options)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTLM_CACHE", str(folder / "cache"))
        learn = classifier(train_tokenizer([TEXT], 300))
        learn.fit_steps(120, 1e-2)
    return str(learn.save_pretrained(folder / "model"))


@cut_is_fine
@pytest.mark.parametrize(
    "name", ["gpt2", "llama", "neox", "mistral", "gemma2", "mixtral", "opt", "bloom", "gru", "mamba"]
)
def test_answers_are_those_of_chat(tok, name):
    lm = random_lm(tok, name)
    lm.model.generation_config.repetition_penalty = 1.2 if name == "llama" else 1.0
    options = {"max_new_tokens": 7, "stop": "e"} if name == "neox" else {"max_new_tokens": 7}
    assert lm.answer(iter(QUESTIONS), bs=6, **options) == [
        lm.chat(text, temperature=0, **options) for text in QUESTIONS
    ]


@cut_is_fine
def test_nothing_is_computed_twice(tok):
    lm, shapes = random_lm(tok), []
    lm.answer(["a", "b"], max_new_tokens=1)
    lm.model.get_input_embeddings().register_forward_hook(lambda _, ids, rows: shapes.append(tuple(rows.shape[:2])))
    answers = lm.answer(["a", "b"], "the cat sat", n=5, temperature=1.0, seed=0, max_new_tokens=2)
    assert [rows for rows, _ in shapes] == [1, 2, 10]
    assert answers == lm.answer(["a", "b"], "the cat sat", n=5, temperature=1.0, seed=0, max_new_tokens=2)
    shapes.clear()
    lm.answer(["a", "b"], choices=["the cat sat on a mat"])
    assert len(shapes) == 3  # the shared prefix, the prompts, and all forced tokens at once


@cut_is_fine
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_short_prompts_are_not_padded_to_a_long_one(tok, name):
    lm, n_positions = CausalLM(config(name, initializer_range=0.4, max_position_embeddings=256), tok), []
    questions = [TEXT[:300], TEXT[7:150], *QUESTIONS]
    alone = [lm.chat(text, temperature=0, max_new_tokens=3) for text in questions]
    assert lm.answer(questions, max_new_tokens=3) == alone
    lm.model.get_input_embeddings().register_forward_hook(lambda _, ids, rows: n_positions.append(ids[0].numel()))
    lm.answer(questions, max_new_tokens=1)
    assert sum(n_positions) < len(questions) * len(tok.encode(questions[0])) * 0.7


@cut_is_fine
def test_batches_shrink_where_answers_may_be_long(tok):
    lm, sizes = CausalLM(config("llama", max_position_embeddings=4096), tok), []
    lm.model.cpu().get_input_embeddings().register_forward_hook(lambda _, ids, rows: sizes.append(len(rows)))
    for limit, most in [(2, 100), (2000, 12)]:
        sizes.clear()
        lm.answer([f"{i} cats" for i in range(100)], max_new_tokens=limit, eos_token_id=range(len(tok)))
        assert max(sizes) == most


def test_rounding_is_not_taken_for_a_model_that_notices_holes(tok):
    model = random_lm(tok).model.eval()
    model.lm_head.register_forward_hook(lambda _, states, logits: logits * (1 + 0.2 * len(logits)))
    assert cache_limit(model)


def test_a_real_model_takes_the_quick_path_in_bf16_and_one_with_alibi_does_not(tok):
    real = load_lm("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="bf16").model
    torch.manual_seed(0)
    alibi = CausalLM(MptConfig(d_model=64, n_heads=4, n_layers=2), tok).model.bfloat16()
    assert cache_limit(real.eval())
    assert not cache_limit(alibi.eval())


def test_samples_follow_the_models_probabilities(tok):
    lm = random_lm(tok)
    chances = (lm.model(torch.tensor([tok.encode("the")])).logits[0, -1] / 0.7).softmax(-1)
    best = tok.decode(chances.argmax())
    texts = lm.generate(["the"], 1, 0.7, top_p=None, n=2000, seed=0, include_prompt=False, bs=500)
    alike = sum(chance.item() for i, chance in enumerate(chances) if tok.decode(i) == best)
    assert texts.count(best) / 2000 == pytest.approx(alike, abs=0.04)


def probability(lm, tok, question, ids):
    prompt = tok.encode(f"User:\n{question}\n\nAssistant:\n")
    logprobs = lm.model.eval()(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].double().log_softmax(-1)
    return logprobs[range(len(ids)), ids].sum().exp().item()


@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral", "gru", "mamba"])
def test_a_choice_is_the_likeliest_as_a_whole(tok, name):
    lm, choices = random_lm(tok, name), ["the cat", "the cat sat on", "the dog sat", "a dog ran", "a owl", "é"]
    spelled = [tok.encode(text) + [tok.eos_token_id] for text in choices]
    chances = torch.tensor([[probability(lm, tok, question, ids) for ids in spelled] for question in QUESTIONS])
    table = lm.answer(QUESTIONS, choices=choices, details=True)
    assert table.answer.tolist() == [choices[i] for i in chances.argmax(1)]
    assert table.confidence.tolist() == pytest.approx(chances.amax(1).tolist(), rel=1e-3, abs=0)


@pytest.mark.parametrize("n", [1, 5])
def test_confidence_is_the_probability_of_the_answer_and_its_end_at_no_extra_pass(tuned, n):
    lm, calls = load_lm(tuned), []
    questions = TABLE.text[10 : 10 + n]
    lm.answer(questions, choices=False)
    lm.model.get_input_embeddings().register_forward_hook(lambda *_: calls.append(1))
    answers = lm.answer(questions, choices=False)
    n_calls = len(calls)
    table = lm.answer(questions, choices=False, details=True)
    assert len(calls) == 2 * n_calls
    assert table.index.equals(questions.index)
    assert table.answer.tolist() == answers
    assert table.finished.all()
    tok = lm.tokenizer
    expected = [probability(lm, tok, q, tok.encode(a) + [tok.eos_token_id]) for q, a in zip(questions, answers)]
    assert table.confidence.tolist() == pytest.approx(expected, rel=1e-4)


@cut_is_fine
@pytest.mark.parametrize("setting", [{"repetition_penalty": 3.0}, {"num_beams": 3}])
def test_an_answer_inherits_no_setting_of_the_base(tok, setting):
    lm = random_lm(tok)
    plain = lm.answer(QUESTIONS, max_new_tokens=9), lm.answer(QUESTIONS, choices=["the cat", "a dog"])
    lm.model.generation_config.update(**setting)
    assert (lm.answer(QUESTIONS, max_new_tokens=9), lm.answer(QUESTIONS, choices=["the cat", "a dog"])) == plain


@pytest.mark.parametrize("prompts", [["a"], ["a", "b"]])
def test_a_model_whose_logits_are_nan_is_an_error(tok, prompts):
    lm = random_lm(tok)
    lm.model.lm_head.weight.data[:] = torch.nan
    with pytest.raises(FloatingPointError, match="NaN"):
        lm.answer(prompts, max_new_tokens=3)


class Tree(pydantic.BaseModel, extra="forbid"):
    name: str
    age: int | None = None


class Park(pydantic.BaseModel):
    open: bool
    size: float = 0
    trees: list[Tree] = pydantic.Field([], max_length=2)
    inner: "Park | None" = None


@pytest.mark.parametrize(
    "text, fits",
    [
        ('{"trees": [{"age": 3, "name": "oak"}, {"name": "é"}], "size": 1.5, "open": true}', True),
        ('{"inner":{"size":12,"open":false},"other":[1],"open":true}', True),
        ('{"size": 2}', False),
        ('{"open": true, "open": true}', False),
        ('{"open": true, "size": "big"}', False),
        ('{"open": true, "trees": [{"name": "a", "height": 1}]}', False),
        ('{"open": true, "trees": [{"name": "a"}, {"name": "b"}, {"name": "c"}]}', False),
        ('{"open": true,}', False),
    ],
)
def test_a_schema_takes_its_keys_in_any_order_and_nothing_else(tok, text, fits):
    matcher = JsonGrammar(PromptEncoder(template_of(tok)), Park, len(tok)).start
    assert (matcher.consume_tokens(tok.encode(text)) and matcher.is_accepting()) == fits


def test_labels_are_remembered_by_every_way_of_saving_and_said_once(tok, capsys):
    learn = classifier(tok, metrics=Graded(token_f1, n=2))
    learn.fit_steps(1, cbs=CheckpointCallback("run"))
    assert capsys.readouterr().err.count("held to the 3 labels") == 1
    learn.export("export.pkl")
    learn.save("saved")
    models = [load_lm(place) for place in (learn.save_pretrained("folder"), learn.save_gguf("a.gguf"), "run")]
    assert "llama-server -m a.gguf --grammar-file a.gbnf" in capsys.readouterr().err
    for lm in [*models, load_learner("export.pkl").lm, classifier(tok).load("saved").lm]:
        assert {*lm.answer(QUESTIONS[:3])} <= {*TABLE.category}
        assert lm.grade(TABLE[:2]).grader == "token_f1"
        assert lm.chat("cat", temperature=0, max_new_tokens=9) not in {*TABLE.category}
    with pytest.warns(FastlmWarning, match="were cut"):
        assert learn.answer(["cat"], choices=False, max_new_tokens=9)[0] not in {*TABLE.category}
    assert json.loads(Path("folder/generation_config.json").read_text())["temperature"] == 0
    assert "PARAMETER temperature 0\n" in Path("Modelfile").read_text()


@cut_is_fine
def test_a_grader_of_ones_own_is_remembered_by_name_and_gets_what_it_names(tok, capsys):
    def exact_match(answer, reference, record, finished, thought):
        return record["points"] * finished + len(thought)

    table = TABLE.assign(points=0.25)
    learn = learner(CausalLMDataLoaders.from_labels(table, tok, label_col="category"), metrics=Graded(exact_match, n=2))
    learn.fit_steps(1)
    table.to_json("test.jsonl", orient="records", lines=True)
    assert learn.grade().mean == learn.grade("test.jsonl").mean == 0.25
    grades = load_lm(learn.save_pretrained("model")).grade(table)
    assert grades.mean != 0.25
    assert "This is fastlm's exact_match, and not your exact_match" in str(grades)


def test_the_commands_give_details_and_lift_the_labels(tuned, capsys):
    TABLE[:12].to_csv("new.csv", index=False)
    assert main(f"answer {tuned} new.csv --out out.csv --details".split()) == 0
    assert "--no-choices lifts" in capsys.readouterr().err
    table = pd.read_csv("out.csv")
    expected = load_lm(tuned).answer(table.text, details=True)
    assert table.confidence.tolist() == pytest.approx(expected.confidence.tolist(), rel=1e-3)
    assert table.finished.all()
    assert main(f"answer {tuned} new.csv --out out.csv".split()) == 1
    capsys.readouterr()
    assert main(f"grade {tuned} new.csv --no-choices".split()) == 0
    printed = capsys.readouterr()
    assert "held to" not in printed.err
    assert "Invented answers" in printed.out


@pytest.mark.parametrize("name", ["llama", "gru"])
def test_answers_fit_a_schema(tok, name):
    class Pet(pydantic.BaseModel, extra="forbid"):
        tame: bool
        legs: int = pydantic.Field(ge=0, le=8)

    lm = random_lm(tok, name)
    assert all(Pet.model_validate_json(text) for text in lm.answer(QUESTIONS[:3], schema=Pet, temperature=1.0, seed=0))
    with pytest.raises(ValueError, match="No answer can meet"):
        lm.answer(["a"], schema={"type": "string", "minLength": 3, "maxLength": 1})


def test_a_batch_that_runs_out_of_memory_is_halved(tuned):
    def tight(_, ids):
        if len(ids[0]) > 3:
            raise torch.OutOfMemoryError("full")

    lm = load_lm(tuned)
    answers, loss = lm.answer(TABLE.text[:12]), lm.evaluate(TABLE).loss
    lm.model.get_input_embeddings().register_forward_pre_hook(tight)
    assert lm.answer(TABLE.text[:12]) == answers
    assert lm.evaluate(TABLE).loss == pytest.approx(loss, abs=1e-5)


def test_faults_name_their_row(tuned):
    lm = load_lm(tuned)
    with pytest.raises(ValueError, match="Prompt 1 .* context holds 128"):
        load_lm(lm.model, lm.tokenizer).answer(["a", TEXT])  # which has no labels, and so cuts no text
    with pytest.raises(ValueError, match="Prompt 2 .*float"):
        lm.answer(["a", "b", float("nan")])
    with pytest.warns(FastlmWarning, match="2 of 2 answers were cut"):
        lm.answer(["cat a", "dog a"], choices=False, max_new_tokens=1)
    with pytest.raises(ValueError, match="ZeroDivisionError.*row 2") as caught:
        lm.grade(TABLE[:6], lambda answer, reference: 1 / (reference != "sang"))
    assert caught.value.answers == TABLE.category[:6].tolist()


@pytest.mark.parametrize(
    "grader, answer, reference, score",
    [
        (same_number, "It costs -$1,200.50.", "-1200.5", 1),
        (same_number, "We count 1, 2, 3", "3", 1),
        (same_number, "1, 2, 3", "3", 0),
        (same_number, "1/8", "5/8", 0),
        (same_number, "8", "5/8", 0),
        (same_number, "7{,}400", "12{,}400", 0),
        (same_number, "It leaves at 9:30.", "11:30", 0),
        (same_number, "It leaves at 9:30.", "9:30", 1),
        (same_number, "20 cm^2", "35 cm^2", 0),
        (same_number, "The area is 35 cm².", "35", 1),
        (same_number, "2", r"\frac{\pi}{2}", 0),
        (same_number, "2", r"3\sqrt{2}", 0),
        (same_number, "2", "(1, 2)", 0),
        (same_number, "2", "It is x^2 + 2.", 0),
        (same_number, "2", "10²", 0),
        (same_number, "5 million", "5", 0),
        (same_number, "400", "There are 12 400 of them", 0),
        (same_number, "0.625", "5/8", 1),
        (same_number, r"so \boxed{12{,}400}.", "12400", 1),
        (same_number, r"It is $-\dfrac{1}{2}$.", "-0,5", 1),
        (same_number, r"\boxed{3 \sqrt{2}}", r"3\sqrt{2}", 1),
        (same_number, "It takes 2½ hours", "2.5", 1),
        (same_number, "Es sind 1.234,5 kg.", "1234.5", 1),
        (same_number, "1,23,456", "123'456", 1),
        (same_number, "答案是12个。", "12", 1),
        (same_number, "3 * 4 = <<3*4=12>>12 eggs\n#### 12", "The answer is **12**.", 1),
        (same_number, "It rose 5% (to 40kg)", "40", 1),
        (same_number, "It is 1e3", "1000", 1),
        (token_f1, "", "A", 0),
        (token_f1, "A.", "a", 1),
        (token_f1, "-5", "5", 0),
        (token_f1, "3.5", "35", 0),
        (token_f1, "C++", "C#", 0),
        (token_f1, "a well-known $1,000 - sum", "Wellknown 1000 sum.", 1),
        (token_f1, "河边。", "河边的小村落", 0.5),
        (same_number, "none", "none", 0),
        (same_number, "v1.2.3", "0.3", 0),
        (token_f1, "", "cat", 0),
        (token_f1, "cat cat dog", "The cat!", 0.5),
        (same_json, "[1, 2]", "[2, 1]", 0),
        (same_json, "{", "{", 0),
        (same_json, '"1"', "1", 0),
    ],
)
def test_graders(grader, answer, reference, score):
    assert grader(answer, reference) == score


@cut_is_fine
def test_grades_remember_the_columns_and_come_from_a_gguf_too(tuned):
    table = TABLE.assign(category=TABLE.category.replace({"sang": "<b>sang"}))
    table.to_csv("test.csv", index=False)
    lm = load_lm(tuned)
    grades = lm.grade("test.csv")
    assert grades.table.prompt.tolist() == TABLE.text.tolist()
    assert grades.interval[0] < grades.mean == pytest.approx(2 / 3)
    assert grades.most_confused() == [("<b>sang", "sang", 30)]
    assert grades.by_label.score.to_dict() == {"<b>sang": 0, "it ran": 1, "it sat": 1}
    assert "30 references are outside the 3 labels" in str(grades)
    assert lm.grade("test.csv", choices=False).n_invented == 0  # "sang" is no reference here, but it is a label
    assert lm.grade("test.csv", choices=False, temperature=99.0, max_new_tokens=1).n_invented > 60
    assert "<b>sang" not in grades._repr_html_()
    assert load_lm(lm.save_gguf("a.gguf")).grade("test.csv").table.answer.equals(grades.table.answer)
    assert (
        lm.grade(
            table, lambda answer, reference, prompt: prompt == [{"role": "user", "content": TABLE.text[0]}]
        ).table.score[0]
        == 1
    )


def test_graded_watches_a_fit_and_changes_nothing(tok):
    plain, watched = (
        classifier(tok),
        classifier(tok, metrics=Graded(exact_match, n=9, max_new_tokens=6, temperature=0.1)),
    )
    for learn in (plain, watched):
        torch.manual_seed(0)
        learn.fit_steps(120, 1e-2, valid_every=60)
    assert same(weights(plain), weights(watched))
    assert not needs_logits(watched)
    watched.fit_steps(2, 1e-4, cbs=SaveModelCallback("exact_match"))
    assert watched.validate()[3] == watched.grade().mean == 1
    assert "token accuracy" in repr(watched.validate())


def test_the_commands_read_a_file_as_training_did(tuned, capsys):
    TABLE.assign(category=[line[:5] for line in (LINES * 2)[:90]]).rename(
        columns={"text": "q", "category": "a"}
    ).to_csv("data.csv")
    flags = "--user-col q --assistant-col a --seed 1 --steps 6 --valid-every 2 --lr 1e-2 --max-new-tokens 5"
    assert main(f"train data.csv --model {tuned} --out out --grader token_f1 --keep-best --replay {flags}".split()) == 0
    history = pd.read_csv("out/history.csv")
    capsys.readouterr()
    assert main(f"review out data.csv --base {tuned} --json".split()) == 0
    best_graded = history[history.token_f1 == history.token_f1.max()]
    assert json.loads(capsys.readouterr().out)["after"]["loss"] == pytest.approx(best_graded.valid_loss.min(), abs=1e-4)
    assert main(f"review out data.csv --base {tuned} --seed 2".split()) == 1
    assert main("grade out data.csv --json --max-new-tokens 5".split()) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["n"] == 90
    assert "was trained on data.csv" in printed.err


@pytest.mark.filterwarnings("ignore:.*the same reward")
def test_a_teacher_a_reward_and_a_log_from_the_command(tuned, monkeypatch, capsys):
    monkeypatch.setattr("fastlm.train.progress_bars.LOG_EVERY", 0)
    TABLE.to_csv("data.csv")
    Path("rewards.py").write_text("def longer(answer, reference):\n    return len(answer)\n")
    train = f"train data.csv --user-col text --assistant-col category --model {tuned} --steps 2 --bs 2"
    assert main(f"{train} --out a --teacher {tuned} --lora 2 --adapter-only --log tensorboard".split()) == 0
    assert list(Path("a/tensorboard").iterdir())
    assert (
        main(
            f"{train} --model a --out b --reward rewards.py:longer --group 2 --max-new-tokens 4 --adapter-only".split()
        )
        == 0
    )
    assert {"reward", "length", "tied"} < {*pd.read_csv("b/history.csv")}
    assert "Step 2 of 2, loss" in capsys.readouterr().err


def test_the_answer_command_says_which_column_it_guessed(tuned, capsys):
    Path("in.csv").write_text("id,remark\n1,cat on it\n")
    assert main(["answer", tuned, "in.csv", "--out", "out.csv"]) == 0
    assert "questions from the column 'remark'" in capsys.readouterr().err


@cut_is_fine
def test_no_part_of_a_prompt_is_dropped_in_silence(tok, capsys):
    lm, prompt = random_lm(tok), "é" * 20  # with its template, 59 tokens of the context's 64
    with pytest.raises(ValueError, match="Prompt 1 .* the longest choice has 9, .* holds 64"):
        lm.answer(["a", prompt], choices=["éééé", "éééà"])
    lm.answer([prompt], max_new_tokens=20, eos_token_id=[])
    assert "1 answer(s) outgrew the context" in capsys.readouterr().err
    with pytest.raises(ValueError, match="12,000,000 characters"):
        lm.answer(["word " * 2_400_000])


@pytest.mark.parametrize(
    "options, message",
    [
        ({"metrics": Graded(exact_match, choices="yes")}, "a list of texts"),
        ({"metrics": Graded(same_json, schema={"type": "thing"})}, "schema"),
        ({"metrics": Graded(exact_match, max_tokens=5)}, "max_tokens"),
        ({"cbs": SampleCallback("a", temprature=0)}, "temprature"),
    ],
)
def test_options_for_answering_are_tried_before_the_first_step(tok, options, message):
    with pytest.raises(ValueError, match=message):
        classifier(tok, **options).fit(1, cbs=Fail(0))
