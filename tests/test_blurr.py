from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from fastai.text.all import (
    ColReader,
    ColSplitter,
    CrossEntropyLossFlat,
    DataBlock,
    Learner,
    LMDataLoader,
    get_text_files,
    perplexity,
)
from helpers import LINES, learner, texts, write

from fastlm import ParentSplitter, blurr, causal_lm_learner


@pytest.fixture
def old_folder(dls):
    "A checkpoint as saved in 2020."
    lm = learner(dls, settings={"n_positions": 128}).lm
    lm.model.config.save_pretrained("old")
    torch.save(lm.model.state_dict(), "old/pytorch_model.bin")
    lm.tokenizer.backend_tokenizer.model.save("old")
    return Path("old")


@pytest.mark.parametrize("name", ["old", "distilgpt2"])
def test_the_2021_program(old_folder, name):
    path = write({"train/a.txt": LINES[0], "train/b.txt": LINES[1], "valid/c.txt": LINES[2]})
    arch, config, tokenizer, model = blurr.BLURR.get_hf_objects(name, model_cls=blurr.AutoModelForCausalLM)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = "[PAD]"
    tfm = blurr.HF_LMBeforeBatchTransform(arch, config, tokenizer, model, lm_strategy_cls=blurr.CausalLMStrategy)
    blocks = [blurr.HF_TextBlock(before_batch_tfm=tfm, input_return_type=blurr.HF_CausalLMInput), blurr.noop]
    block = DataBlock(
        blocks=blocks,
        get_items=partial(get_text_files, folders=["train", "valid"]),
        splitter=ParentSplitter(),
        dl_type=LMDataLoader,
    )
    dls = block.dataloaders(path, seq_len=72, verbose=True)
    assert (
        arch == "gpt2"
        and isinstance(dls.train, LMDataLoader)
        and texts(dls.train) == LINES[:2]
        and dls.valid.seq_len == 72
    )
    dls.show_batch(dataloaders=dls, max_n=2)
    learn = causal_lm_learner(dls, model)
    before = learn.validate(0)[0]
    learn.fit(2)
    assert learn.validate(0)[0] < before


def test_the_1_0_names_with_fastais_own_learner(old_folder):
    df = pd.DataFrame({"text": LINES, "is_valid": [False] * 60 + [True] * 10})
    objects = blurr.get_hf_objects(old_folder, blurr.AutoModelForCausalLM)
    blocks = (
        blurr.TextBlock(
            batch_tokenize_tfm=blurr.LMBatchTokenizeTransform(*objects, max_length=16),
            input_return_type=blurr.CausalLMTextInput,
        ),
        blurr.noop,
    )
    dls = DataBlock(blocks=blocks, get_x=ColReader("text"), splitter=ColSplitter()).dataloaders(df, bs=4)
    plain = Learner(
        dls,
        blurr.BaseModelWrapper(objects[3]),
        loss_func=CrossEntropyLossFlat(),
        cbs=[blurr.BaseModelCallback],
        metrics=[perplexity],
        splitter=blurr.blurr_splitter,
    )
    for learn in (
        plain,
        blurr.BlearnerForLM.from_data(df, old_folder, dl_kwargs={"bs": 2}),
        blurr.BlearnerForLM.from_data(df, old_folder, dblock_splitter=ColSplitter()),
    ):
        before = learn.validate()[0]
        learn.fit_one_cycle(1, 1e-2)
        learn.show_results(learner=learn, trunc_at=20)
        assert learn.validate()[0] < before and learn.blurr_generate(["the"], max_length=6)[0][
            "generated_texts"
        ].startswith("the")
    with pytest.raises(ValueError, match="BertMLMStrategy"):
        blurr.LMBatchTokenizeTransform(*objects, lm_strategy_cls=blurr.BertMLMStrategy)
