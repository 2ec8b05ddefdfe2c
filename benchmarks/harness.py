"""Runs each job in a process of its own, with an empty token cache, and prints tables."""

import importlib
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Result = dict[str, Any]


def run(job: str, launcher: Sequence[str] = (), env: dict[str, str] | None = None, **options: Any) -> Result:
    "What `job`, given as 'module.function', returns, with its peak resident memory in `peak_mb`."
    import_path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    with tempfile.TemporaryDirectory() as scratch:
        env = (
            os.environ
            | {"FASTLM_CACHE": scratch, "HF_DATASETS_CACHE": scratch, "PYTHONPATH": import_path}
            | (env or {})
        )
        command = [sys.executable, *launcher, "-m", "benchmarks.harness", job, json.dumps(options)]
        done = subprocess.run(command, cwd=scratch, env=env, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{job} {options} failed:\n{done.stderr[-3000:]}")
        return json.loads(Path(scratch, "result.json").read_text())


def in_turn(repeats: int, jobs: dict[str, Result]) -> dict[str, list[Result]]:
    "The results of each job, taking turns so that a slow minute of the machine is shared."
    turns = [{name: run(**job) for name, job in jobs.items()} for _ in range(repeats)]
    return {name: [turn[name] for turn in turns] for name in jobs}


def median(results: list[Result], key: str) -> float:
    return statistics.median(result[key] for result in results)


def table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print(
            "| "
            + " | ".join(
                f"{cell:,.{4 if cell < 100 else 0}f}" if isinstance(cell, float) else str(cell) for cell in row
            )
            + " |",
            flush=True,
        )
    print()


def compare(results: dict[str, list[Result]], key: str, peer: str) -> None:
    "Medians of `key` with their ranges, and their ratios to `peer`'s with the range over the turns."
    rows = []
    for name, runs in results.items():
        values = [result[key] for result in runs]
        ratios = [value / theirs[key] for value, theirs in zip(values, results[peer])]
        ratio = f"{median(runs, key) / median(results[peer], key):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        rows.append([name, median(runs, key), min(values), max(values), ratio])
    table(["", key, "lowest", "highest", f"× {peer}"], rows)


if __name__ == "__main__":
    module, function = sys.argv[1].split(".")
    result = getattr(importlib.import_module(f"benchmarks.{module}"), function)(**json.loads(sys.argv[2]))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    if "torch" in sys.modules and (cuda := sys.modules["torch"].cuda).is_initialized() and cuda.max_memory_allocated():
        peak = cuda.max_memory_allocated() / 1e6
    if os.environ.get("RANK", "0") == "0":
        Path("result.json").write_text(json.dumps(result | {"peak_mb": peak}))
