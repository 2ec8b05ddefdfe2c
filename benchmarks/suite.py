"""The judge of `fine_tune()`: seven unlike tasks, beside four plain epochs and the best baseline with no model.

Each result is kept under a checksum of fastlm's code, so tasks can be run one at a time, and none is run twice.
On labels, a sentence embedding with logistic regression runs too.
Make choices with `--dev`, which scores on other training rows and never reads a test set.
"""

import argparse
import json
import sqlite3
import time
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from fastai.torch_core import set_seed
from sklearn.linear_model import LogisticRegressionCV
from transformers import AutoModel, AutoTokenizer

import fastlm
from benchmarks.chats import MODEL, instructions
from benchmarks.harness import Result, run, table
from fastlm import CausalLM, CausalLMDataLoaders, CausalLMLearner, causal_lm_learner, chrf, exact_match, same_json
from fastlm.grades.baselines import baseline_scores
from fastlm.grades.intervals import mean_interval
from fastlm.text.labels import Labels
from fastlm.tokens.prompts import Example, conversation_of

TEXT_MODEL, EMBEDDER = "distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"
CONTENDERS = "fine_tune()", "4 epochs", "no model", "embedding"
LABEL_TASKS = "banking77", "cola"
RESULTS = Path(".benchmarks", "suite.jsonl")


@dataclass
class Texts:
    "Documents to train on, and a text to score."

    train: list[str]
    scored: str


@dataclass
class Questions:
    "Tables with a `question` and an `answer`, to train on and to grade."

    train: pd.DataFrame
    scored: pd.DataFrame
    grader: Callable[[str, str], float]
    are_labels: bool = False


def shakespeare(data: Path, dev: bool) -> Texts:
    text = (data / "tinyshakespeare.txt").read_text()
    return Texts([text[:20_000]], text[30_000:40_000] if dev else text[20_000:30_000])


def peps(data: Path, dev: bool) -> Texts:
    def documents(split: str) -> list[str]:
        return [file.read_text(encoding="utf-8") for file in sorted((data / "peps" / split).iterdir())]

    return Texts(documents("train"), "\n".join(documents("valid" if dev else "test")))


def _splits(folder: Path, dev: bool, extension: str = "csv") -> tuple[pd.DataFrame, pd.DataFrame]:
    "Return the training and the test table; with `dev`, four fifths of the training table and the rest."

    def read(split: str) -> pd.DataFrame:
        file = folder / f"{split}.{extension}"
        rows = pd.read_csv(file) if extension == "csv" else pd.read_json(file, lines=True)
        return rows.set_axis(["question", "answer"], axis=1)

    train = read("train")
    if not dev:
        return train, read("test")
    others = train.sample(frac=0.2, random_state=0)
    return train.drop(others.index), others


def _rows_of(database: Path, query: str) -> Counter[tuple[object, ...]] | None:
    "Return the rows that `query` gives; None if it fails, does more than read, or runs for over two seconds."
    reading = sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION
    deadline = time.monotonic() + 2
    with closing(sqlite3.connect(f"{database.as_uri()}?mode=ro", uri=True)) as connection:
        connection.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in reading else sqlite3.SQLITE_DENY)
        connection.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)
        try:
            cursor = connection.execute(query)
            return Counter(cursor) if cursor.description else None  # an empty answer is no query
        except (sqlite3.Error, sqlite3.Warning, ValueError):
            return None


def geoquery(data: Path, dev: bool) -> Questions:
    rows_of = partial(_rows_of, data / "geoquery" / "geography.sqlite")

    def same_rows(answer: str, reference: str) -> bool:
        rows = rows_of(answer)
        return rows is not None and rows == rows_of(reference)

    return Questions(*_splits(data / "geoquery", dev), same_rows)


def e2e(data: Path, dev: bool) -> Questions:
    as_text = partial(json.dumps, ensure_ascii=False)
    train, scored = (rows.assign(answer=rows.answer.map(as_text)) for rows in _splits(data / "e2e", dev, "jsonl"))
    return Questions(train, scored, same_json)


def open_instructions(data: Path, dev: bool) -> Questions:
    exchanges = [(row["prompt"][0]["content"], row["completion"][0]["content"]) for row in instructions(str(data))]
    rows = pd.DataFrame(exchanges, columns=["question", "answer"])
    return Questions(rows[:300], rows[300:600] if dev else rows[935:1045], chrf)


def banking77(data: Path, dev: bool) -> Questions:
    def read(name: str) -> pd.DataFrame:
        return pd.read_csv(data / "banking77" / f"{name}.csv").set_axis(["question", "answer"], axis=1)

    train, scored = read("train_10"), read("train" if dev else "test")
    if dev:
        is_trained_on = scored.question.str.lower().str.strip().isin(train.question.str.strip())
        scored = scored[~is_trained_on].groupby("answer").sample(20, random_state=0)
    return Questions(train, scored, exact_match, are_labels=True)


def cola(data: Path, dev: bool) -> Questions:
    return Questions(*_splits(data / "cola", dev), exact_match, are_labels=True)


TASKS: dict[str, Callable[[Path, bool], Texts | Questions]] = {
    "shakespeare": shakespeare,
    "peps": peps,
    "instructions": open_instructions,
    "e2e": e2e,
    "geoquery": geoquery,
    "banking77": banking77,
    "cola": cola,
}


def _train(learn: CausalLMLearner, contender: str) -> Result:
    start = time.perf_counter()
    if contender == "fine_tune()":
        learn.fine_tune()
    else:
        learn.fit_one_cycle(4)
    return {"seconds": time.perf_counter() - start, "steps": len(learn.recorder.losses)}


def _figure(scores: np.ndarray) -> Result:
    return {"figure": float(scores.mean()), "interval": [float(end) for end in mean_interval(scores)]}


def _passages(text: str) -> list[str]:
    return [text[start : start + 1000] for start in range(0, len(text) - 999, 1000)]


def _losses(lm: CausalLM, passages: list[str]) -> np.ndarray:
    return np.array([lm.score(passage).loss for passage in passages])


def _counted_losses(lm: CausalLM, task: Texts) -> np.ndarray:
    "Return the loss of each passage when a token's probability is its count in the training text, plus a tenth."
    counts = np.bincount(lm.tokenizer.encode("\n".join(task.train)), minlength=len(lm.tokenizer)) + 0.1
    surprise = -np.log(counts / counts.sum())
    return np.array([surprise[lm.tokenizer.encode(passage)].mean() for passage in _passages(task.scored)])


def _on_text(data: Path, task: Texts, contender: str, seed: int) -> Result:
    "Return the fall of the loss on the scored text, and its rise on WikiText."
    learn = causal_lm_learner(CausalLMDataLoaders.from_texts(task.train, TEXT_MODEL, seed=seed))
    scored = _passages(task.scored)
    outside = _passages((data / "wikitext-2-test.txt").read_text(encoding="utf-8")[:12_000])
    before, outside_before = _losses(learn.lm, scored), _losses(learn.lm, outside)
    if contender == "no model":
        return _figure(before - _counted_losses(learn.lm, task))
    cost = _train(learn, contender)
    forgetting = float((_losses(learn.lm, outside) - outside_before).mean())
    return _figure(before - _losses(learn.lm, scored)) | cost | {"forgetting": forgetting}


def _without_a_model(task: Questions) -> Result:
    "Return the figure of the best of the baselines that a grade shows."
    train, scored = (
        [Example(conversation_of(question), answer) for question, answer in rows.itertuples(index=False)]
        for rows in (task.train, task.scored)
    )
    labels = Labels(tuple(sorted(set(task.train.answer)))) if task.are_labels else Labels()
    scores = baseline_scores(scored, task.grader, train, labels)
    return _figure(scores[scores.mean().idxmax()].to_numpy())


def _labels_by_embedding(task: Questions) -> list[str]:
    "Classify mean-pooled embeddings of unit length. Cross-validation on the training rows chooses the regularisation."
    tokenizer, encoder = AutoTokenizer.from_pretrained(EMBEDDER), AutoModel.from_pretrained(EMBEDDER)

    @torch.no_grad()
    def embedded(texts: pd.Series) -> np.ndarray:
        sums = []
        for start in range(0, len(texts), 64):
            batch = tokenizer(texts[start : start + 64].tolist(), padding=True, truncation=True, return_tensors="pt")
            sums.append((encoder(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1))
        return torch.nn.functional.normalize(torch.cat(sums)).numpy()

    classifier = LogisticRegressionCV(Cs=[1, 10, 100], scoring="accuracy", max_iter=1000)
    return list(
        classifier.fit(embedded(task.train.question), task.train.answer).predict(embedded(task.scored.question))
    )


def _on_questions(task: Questions, contender: str, seed: int, keep: str | None) -> Result:
    if contender == "no model":
        return _without_a_model(task)
    if contender == "embedding":
        answers, cost = _labels_by_embedding(task), {}
    else:
        if task.are_labels:
            dls = CausalLMDataLoaders.from_labels(task.train, MODEL, text_col="question", label_col="answer", seed=seed)
        else:
            dls = CausalLMDataLoaders.from_chats(task.train, MODEL, seed=seed)
        learn = causal_lm_learner(dls)
        cost = _train(learn, contender)
        if keep:
            learn.save_pretrained(keep)
        answers = learn.answer(task.scored.question)
    return _figure(np.array([float(task.grader(*pair)) for pair in zip(answers, task.scored.answer)])) | cost


def job(data: str, task: str, contender: str, seed: int, dev: bool, keep: str | None = None) -> Result:
    set_seed(seed)
    loaded = TASKS[task](Path(data), dev)
    if isinstance(loaded, Texts):
        return _on_text(Path(data), loaded, contender, seed)
    return _on_questions(loaded, contender, seed, keep)


def _kept(data: str, keep: str | None, **key: object) -> Result:
    "Return the result of `job` with today's code, which is run only if no earlier call has kept it."
    sources = [*sorted(Path(fastlm.__file__).parent.rglob("*.py")), Path(__file__)]
    named = key | {"code": zlib.crc32(b"".join(source.read_bytes() for source in sources))}
    for line in RESULTS.read_text().splitlines() if RESULTS.exists() else []:
        if json.loads(line)["key"] == named:
            return json.loads(line)
    result = {"key": named} | run("suite.job", data=data, keep=keep, **key)
    RESULTS.parent.mkdir(exist_ok=True)
    with open(RESULTS, "a") as file:
        file.write(json.dumps(result) + "\n")
    return result


def report(
    data: str,
    tasks: list[str],
    seeds: list[int],
    dev: bool = False,
    contenders: Sequence[str] = CONTENDERS,
    keep: Path | None = None,
) -> None:
    for task in tasks:
        rows, columns = [], ("forgetting", "steps", "seconds", "peak_mb")
        for contender in contenders:
            if contender == "embedding" and task not in LABEL_TASKS:
                continue
            folder = str(keep.resolve() / task) if keep and contender == "fine_tune()" else None
            for seed in seeds if contender in CONTENDERS[:2] else seeds[:1]:
                result = _kept(data, folder, task=task, contender=contender, seed=seed, dev=dev)
                figure = "{:.3f} ({:.3f} to {:.3f})".format(result["figure"], *result["interval"])
                rows.append([contender, seed, figure, *(result.get(key, "") for key in columns)])
        table([task, "seed", "figure", *columns], rows)


def suite(data: str, repeats: int) -> None:
    "fine_tune() on seven tasks; python -m benchmarks.suite runs some of them, or scores without the test sets"
    report(data, list(TASKS), seeds=[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.suite", description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("tasks", nargs="*", help=f"default: {' '.join(TASKS)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--dev", action="store_true", help="score on other training rows, and not on the test sets")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="run only these contenders")
    parser.add_argument("--keep", type=Path, help="save fine_tune()'s models of answers and labels in this folder")
    args = parser.parse_args()
    if unknown := set(args.tasks) - set(TASKS):
        parser.error(f"no task named {', '.join(unknown)}")
    report(str(args.data.resolve()), args.tasks or list(TASKS), args.seeds, args.dev, args.only, args.keep)
