"""Training steps beside release 0.2.0's, and on a CPU with bf16 beside the peers with `bf16=True`."""

import io
import os
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.half import has_bf16
from benchmarks.harness import Result, compare, in_turn, median, run, table

RELEASE = "b2cbf93"  # 0.2.0


@contextmanager
def _release() -> Iterator[dict[str, str]]:
    "Yield the environment in which a job imports the release's fastlm. It comes from git's history."
    root = Path(__file__).parents[1]
    archive = subprocess.run(["git", "archive", RELEASE, "fastlm"], cwd=root, capture_output=True, check=True).stdout
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
        yield {"PYTHONPATH": f"{folder}{os.pathsep}{root}"}


def _race(repeats: int, job: Result, peer: str | None, key: str, limit: float) -> None:
    "Print the race of `job`. `limit` is the rate that its matrix products alone would allow."
    with _release() as env:
        jobs = {"fastlm": job | {"who": "fastlm"}, "0.2.0": job | {"who": "fastlm", "env": env}}
        if peer and job["precision"] == "bf16":
            jobs[peer] = job | {"who": peer}
        results = in_turn(repeats, jobs)
    for other in list(jobs)[1:]:
        for figure in (key, "peak_mb"):
            compare({name: results[name] for name in ("fastlm", other)}, figure, other)
    table(["", "share of the limit"], [[name, median(runs, key) / limit] for name, runs in results.items()])


def _race_on_queries(data: str, repeats: int, precision: str, n_queries: int, peer: str | None) -> None:
    row_gflop = run("chats.products_job", data=data, n_queries=n_queries)["GFLOP"]
    limit = run("contenders.limit", precision=precision)["GFLOP/s"] / row_gflop
    job = {"job": "chats.chat_job", "data": data, "precision": precision, "n_queries": n_queries}
    _race(repeats, job, peer, "rows/s", limit)


def longer_fit(data: str, repeats: int) -> None:
    "38 steps on GeoQuery beside 0.2.0, in bf16 on a CPU that has it: the cost of new shapes, and of a growing heap"
    _race_on_queries(data, repeats, "bf16" if has_bf16() else "fp32", 300, None)


def beside_release(data: str, repeats: int) -> None:
    "steps on text and on GeoQuery beside 0.2.0; on a CPU with bf16, also in that and beside the peers"
    for precision in ("bf16", "fp32") if has_bf16() else ("fp32",):
        limit, shared = run("contenders.limit", precision=precision), {"data": data, "precision": precision}
        table([precision, "GFLOP/s"], [["a large matrix product", limit["GFLOP/s"]]])
        _race(repeats, shared | {"job": "contenders.train"}, "trainer", "tokens/s", limit["tokens/s"])
        _race_on_queries(data, repeats, precision, 80, "trl")
