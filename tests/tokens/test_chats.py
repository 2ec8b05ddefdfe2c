"""Conversations: the template's own ids, the answers scored, and the same gradients however they are laid out."""

import copy
import importlib.util
import json
import re
from pathlib import Path

import datasets
import pandas as pd
import pytest
import torch
import transformers
from fastai.text.all import DataBlock, IndexSplitter
from helpers import EOT, LINES, TEXT, Fail, Gradients, learner, plain_loss, same, weights, write

from fastlm import CausalLMDataLoaders, ChatBlock, CheckpointCallback, SampleCallback, load_lm, train_tokenizer
from fastlm.runtime.messages import FastlmWarning
from fastlm.tokens.templates import PLAIN, with_fixed_date

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def turns(*texts):
    return [{"role": ["user", "assistant"][i % 2], "content": text} for i, text in enumerate(texts)]


def rows(dl):
    "Each row's whole text, and its scored stretches."
    found = []
    for x, y in dl.dataset:
        stretches = re.findall(r"[^|]+", "".join("|" if i < 0 else f"{i} " for i in y.tolist()))
        answers = [dl.tokenizer.decode([*map(int, ids.split())]) for ids in stretches]
        found.append(([*x.tolist(), int(y[-1])], answers))
    return found


def chats(source, tok, **options):
    return CausalLMDataLoaders.from_chats(source, tok, **{"valid_pct": 0, "seed": 0} | options)


FAQ = [turns(line[:12], line[-9:]) if i % 3 else turns("a", "cat", line[:9], "dog") for i, line in enumerate(LINES)]


@pytest.mark.parametrize(
    "record, options",
    [
        ({"Messages": turns("Cut.\n\nIt", "Done")}, {}),
        ({"id": 1, "conversations": [{"from": "human", "value": "Cut.\n\nIt"}, {"from": "gpt", "value": "Done"}]}, {}),
        ({"instruction": "Cut.", "input": "It", "output": "Done"}, {}),
        ({"instruction": "Cut.\n\nIt", "input": "", "output": "Done" + EOT}, {}),
        ({"prompt": "Cut.\n\nIt", "completion": "Done"}, {}),
        ({"prompt": turns("Cut.\n\nIt"), "completion": turns("", "Done")[1:]}, {}),
        ({"QUESTION": "Cut.\n\nIt", "Answer": "Done"}, {}),
        ({"q": "Cut.\n\nIt", "a": "Done"}, {"user_col": "q", "assistant_col": "a"}),
    ],
)
def test_every_shape_from_every_source(tok, record, options):
    frame = pd.DataFrame([record])
    files = {"a.jsonl": json.dumps(record), "a.json": json.dumps({"data": [record]}), "a.parquet": frame.to_parquet()}
    files["b.json"] = json.dumps(record)
    if all(isinstance(value, str) for value in record.values()):
        files["a.csv"] = frame.to_csv(index=False) if not options else "q,a\n" + frame.to_csv(index=False, header=False)
    expected = [(tok.encode(f"User:\nCut.\n\nIt\n\nAssistant:\nDone{EOT}"), [f"Done{EOT}"])]
    paths = [
        str(write(files) / name) for name in files if not (name == "b.json" and isinstance(record.get("prompt"), list))
    ]
    for source in [[record], frame, datasets.Dataset.from_list([record]), *paths]:
        assert rows(chats(source, tok, **options).train) == expected, source
    assert (
        rows(DataBlock(ChatBlock(tok, **options), splitter=IndexSplitter([1])).dataloaders([record] * 2).train)
        == expected
    )


def test_train_on_and_no_template(tok):
    def scored(**options):
        return rows(chats([turns("a", "cat", "the", "dog")], tok, **options).train)[0][1]

    assert scored() == [f"cat{EOT}", f"dog{EOT}"]
    assert scored(train_on="last") == [f"dog{EOT}"]
    assert scored(chat_template=False, train_on="all") == [tok.decode(tok.encode(f"acat{EOT}thedog{EOT}")[1:])]
    assert tok.chat_template == PLAIN


TEMPLATES = sorted(Path(importlib.util.find_spec("trl").origin).with_name("chat_templates").glob("*.jinja"))
needs_templates = pytest.mark.skipif(len(TEMPLATES) < 100, reason="needs a TRL that ships its templates")


def outcome(path):
    "'refused', or 'works' once the template's rows have been checked."
    template = path.read_text(encoding="utf-8")
    tok = train_tokenizer(["ab"], 257)
    tok.add_tokens(sorted({*re.findall(r"<[^<>\s'\"]{2,30}>|\[/?[A-Z_]+\]", template)}), special_tokens=True)
    tok.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    messages = turns("First question?", "First answer.", "Second question?", "Second answer.")
    try:
        dls = chats([messages], tok, chat_template=template, seq_len=9999)
    except ValueError as error:
        assert "chat template" in str(error)
        return "refused"
    found, render = (
        rows(dls.train),
        lambda n, **more: tok.apply_chat_template(
            messages[:n], chat_template=with_fixed_date(template), tokenize=False, **more
        ),
    )
    answers = [answer for _, scored in found for answer in scored]
    (end,) = dls.train.store.template.end_ids
    assert len(answers) == 2, path.name
    assert render(4).startswith(tok.decode(found[-1][0])), path.name
    for n, answer in zip((1, 3), answers):
        assert messages[n]["content"] in answer and "question" not in answer, path.name
        assert tok.encode(answer).index(end) == len(tok.encode(answer)) - 1, path.name
        prompt = dls.tokenizer.apply_chat_template(messages[:n], add_generation_prompt=True, tokenize=False)
        assert any(tok.decode(ids).startswith(prompt + answer) for ids, _ in found), path.name
    return "works"


@needs_templates
def test_every_template_in_trl_works_or_is_refused(record_property):
    refused = [path.stem for path in TEMPLATES if outcome(path) == "refused"]
    record_property("templates", f"{len(TEMPLATES) - len(refused)} of {len(TEMPLATES)} work; refused: {refused}")
    assert [name for name in refused if re.match("llama|qwen|gemma|mistral|phi", name)] == []
    assert len(refused) < len(TEMPLATES) / 4


@needs_templates
def test_tool_calls_pass_through_and_only_the_assistant_is_scored(tok):
    call = {"type": "function", "function": {"name": "weather", "arguments": {"days": 2}}}
    messages = [
        *turns("Rain?"),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "dry"},
        *turns("", "No.")[1:],
    ]
    path = write({"a.jsonl": json.dumps({"messages": messages})}) / "a.jsonl"
    qwen = next(path for path in TEMPLATES if path.stem == "qwen2_5").read_text(encoding="utf-8")
    ((ids, (first, second)),) = rows(chats(path, tok, chat_template=qwen).train)
    assert ('"days": 2' in first, second, "dry" in tok.decode(ids)) == (True, "No.<|im_end|>", True)
    with pytest.raises(ValueError, match="line 1.*leaves out tool calls"):
        chats(path, tok, chat_template=CHATML)


@pytest.mark.parametrize(
    "record, message",
    [
        ({"messages": [{"role": "narrator", "content": "a"}]}, "unknown role 'narrator'"),
        ({"messages": turns("a")}, "answer is missing"),
        ({"question": "a", "answer": None}, "answer is missing"),
        ({"messages": turns([{"type": "image"}], "b")}, "not text"),
        ({"question": "", "answer": "a"}, "question is missing"),
    ],
)
def test_a_bad_record_is_named_or_counted(tok, record, message):
    path = write({"a.jsonl": f"{json.dumps({'messages': FAQ[1]})}\n{json.dumps(record)}"}) / "a.jsonl"
    with pytest.raises(ValueError, match=f"a.jsonl, line 2.*{message}"):
        chats(path, tok)
    with pytest.warns(FastlmWarning, match="1 broken rows"):
        assert len(chats(path, tok, bad_rows="skip").train.dataset) == 1


def test_what_does_not_fit_is_cut_by_exchanges_or_skipped(tok, capsys):
    source = [turns("a", "cat", "the", TEXT[:300]), turns("a", TEXT[:300]), turns("a", "dog")]
    dls = chats(source, tok, seq_len=40)
    assert [answers for _, answers in rows(dls.train)] == [[f"cat{EOT}"], [f"dog{EOT}"]]
    report = dls.report().train
    assert (report.cut, report.skipped, report.turns) == (1, {"conversations that do not fit seq_len": 1}, 2)
    assert "1 were skipped" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"None of the conversations fits seq_len=4: they have \d+ to \d+"):
        chats(source, tok, seq_len=4)


def test_a_folder_and_its_report(tok):
    files = {"train.json": FAQ[:9], "dev.json": [FAQ[1], turns("new", "one")], "test.json": FAQ[20:23]}
    dls = CausalLMDataLoaders.from_chats(
        write({name: json.dumps(chat) for name, chat in files.items()} | {"README.md": "a"}), tok
    )
    assert [len(dl.dataset) for dl in (dls.train, dls.valid, dls.test)] == [9, 2, 3]
    with pytest.warns(FastlmWarning, match="leak: 50%"):
        assert "tokens scored" in repr(dls.report())


@pytest.mark.parametrize(
    "name", ["gpt2", "llama", "neox", "mistral", "mixtral", "opt", "gemma2", "bloom", "gru", "mamba"]
)
@pytest.mark.parametrize("options", [{}, {"accum_steps": 2, "grad_checkpoint": True}])
def test_gradients_equal_those_of_padded_rows(tok, name, options):
    if name == "gru":
        options = {}
    dls = chats(FAQ[:8], tok, valid=FAQ[8:14], bs=8 // options.get("accum_steps", 1), system="a cat")
    learn, seen, widths = learner(dls, name, **options), Gradients(), []
    model = copy.deepcopy(learn.lm.model)
    assert learn.validate()[0] == pytest.approx(plain_loss(model.eval(), dls.valid)[0].item(), abs=1e-5)
    plain_loss(model, dls.train)[0].backward()
    learn.lm.model.get_input_embeddings().register_forward_hook(lambda _, ids, rows: widths.append(len(rows)))
    learn.fit(1, cbs=seen)
    torch.testing.assert_close(
        seen.kept[0], {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    )
    if name != "gemma2":  # whose attention depends on the version of transformers
        assert (widths[0] == 1) == (name not in ["bloom", "gru", "mamba"])


@pytest.mark.parametrize("options", [{}, {"chat_template": CHATML}])
def test_a_model_learns_to_answer_and_stop_here_and_in_transformers(tok, options, capsys):
    source = [turns("cat", "it sat"), turns("dog", "it ran on")]
    dls = chats(source, tok, valid=source, system="a", **options)
    learn = learner(dls, settings={"n_layer": 1, "n_embd": 32, "n_positions": 128})
    learn.fit_steps(100, 2e-2, cbs=SampleCallback("dog", 100, temperature=0))
    dls.show_batch(), learn.show_results()
    out = capsys.readouterr().out
    assert "dog\nit ran on" in out and "⟦it sat<|" in out and "✓" in out
    assert learn.top_losses(1)[0].text.startswith("it ")
    lm = load_lm(folder := learn.save_pretrained("out"))
    assert lm.chat("cat", temperature=0) == "".join(learn.chat(turns("cat"), stream=True, temperature=0)) == "it sat"
    assert lm.evaluate(source).loss == pytest.approx(learn.validate()[0], abs=1e-5)
    tokenizer, model = (
        auto.from_pretrained(folder) for auto in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM)
    )
    prompt = tokenizer.apply_chat_template(
        turns("dog"), add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    answer = model.generate(**prompt, max_new_tokens=30)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer[:-1]) == "it ran on"


def test_a_start_token_is_written_once(tok):
    tok.add_special_tokens({"bos_token": "<s>"})
    tok.add_bos_token = True
    ((ids, _),) = rows(chats([turns("a", "cat")], tok).train)
    assert ids.count(tok.bos_token_id) == int(tok.encode("a")[0] == tok.bos_token_id)


def test_a_resumed_fit_ends_the_same(tok):
    def fit(*cbs):
        learn = learner(chats(FAQ, tok), settings={"resid_pdrop": 0.1}, lora=2)
        learn.fit_steps(6, cbs=list(cbs))
        return weights(learn)

    with pytest.raises(RuntimeError, match="crash"):
        fit(CheckpointCallback("run", 2), Fail(3))
    assert same(fit(CheckpointCallback("run", 2), Fail(4)), fit())
