import os
import random

# Most tests compare bits, and a GPU adds in no fixed order. It has to be hidden before fastai's import opens it.
if not os.environ.get("FASTLM_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest
import torch
from helpers import TEXT, loaders
from hypothesis import HealthCheck, settings
from transformers import AutoTokenizer

from fastlm import train_tokenizer

os.environ["MPLBACKEND"] = "Agg"
torch.set_num_threads(1)  # the suite runs one worker a core
settings.register_profile(
    "quick", derandomize=True, max_examples=40, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    "Each test has its own working folder, token cache and seed."
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FASTLM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.manual_seed(0)
    random.seed(0)  # loaders without a seed take their order from it


@pytest.fixture
def tok():
    return train_tokenizer([TEXT], 300)


@pytest.fixture
def gpt2_tok():
    return AutoTokenizer.from_pretrained("distilgpt2")


@pytest.fixture
def dls(tok):
    return loaders(tok)
