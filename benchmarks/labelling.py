"""A tuned model as a labeller, beside a sentence embedding with logistic regression. Test rows choose nothing."""

import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from fastai.torch_core import set_seed
from sklearn.linear_model import LogisticRegressionCV
from transformers import AutoModel, AutoTokenizer

from benchmarks.chats import MODEL
from benchmarks.harness import Result, run, table
from fastlm import CausalLMDataLoaders, causal_lm_learner

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
TASKS = {
    "banking77": ("banking77/train_10.csv", "banking77/test.csv"),
    "cola": ("cola/train.csv", "cola/test.csv"),
}
SEEDS = 0, 1


def _splits(data: str, task: str) -> list[pd.DataFrame]:
    return [pd.read_csv(Path(data, file)).set_axis(["text", "label"], axis=1) for file in TASKS[task]]


def tuned_job(data: str, task: str, seed: int, valid_pct: float) -> Result:
    set_seed(seed)
    train, test = _splits(data, task)
    learn = causal_lm_learner(CausalLMDataLoaders.from_labels(train, MODEL, valid_pct=valid_pct, seed=seed))
    start = time.perf_counter()
    learn.fine_tune()
    cost = {"seconds": time.perf_counter() - start, "steps": len(learn.recorder.losses)}
    return {"right": learn.grade(test).mean} | cost


def embedding_job(data: str, task: str) -> Result:
    "Mean-pooled embeddings of unit length. Cross-validation on the training rows chooses the regularisation."
    train, test = _splits(data, task)
    tokenizer, encoder = AutoTokenizer.from_pretrained(EMBEDDER), AutoModel.from_pretrained(EMBEDDER)

    @torch.no_grad()
    def embedded(texts: pd.Series) -> np.ndarray:
        sums = []
        for start in range(0, len(texts), 64):
            batch = tokenizer(texts[start : start + 64].tolist(), padding=True, truncation=True, return_tensors="pt")
            sums.append((encoder(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1))
        return torch.nn.functional.normalize(torch.cat(sums)).numpy()

    start = time.perf_counter()
    classifier = LogisticRegressionCV(Cs=[1, 10, 100], scoring="accuracy", max_iter=1000)
    classifier.fit(embedded(train.text), train.label)
    cost = {"seconds": time.perf_counter() - start, "steps": ""}
    return {"right": float(classifier.score(embedded(test.text), test.label))} | cost


def labels(data: str, repeats: int) -> None:
    "the share of right labels on Banking77's ten-shot split and on CoLA, on one core"
    held_out = {"fine_tune()": 0.1, "with valid_pct=0": 0}
    for task in TASKS:
        shared = {"env": {"OMP_NUM_THREADS": "1"}, "data": data, "task": task}
        results = {
            f"{name}, seed {seed}": run("labelling.tuned_job", seed=seed, valid_pct=valid_pct, **shared)
            for name, valid_pct in held_out.items()
            for seed in SEEDS
        }
        results["embedding and logistic regression"] = run("labelling.embedding_job", **shared)
        rows = [[name, result["right"], result["steps"], result["seconds"]] for name, result in results.items()]
        train, test = _splits(data, task)
        rows.append(["commonest label", float((test.label == train.label.mode()[0]).mean()), "", ""])
        table([task, "right", "steps", "seconds"], rows)
