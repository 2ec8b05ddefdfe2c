import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from distributed_job import scenarios
from helpers import TEXT, python, same, write

from fastlm import load_lm

TORCHRUN = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"--master-port={probe.getsockname()[1]}"


def test_two_nodes_match_one_process_and_a_dead_rank_ends_the_job(tmp_path):
    port, nodes = free_port(), []
    for node in range(2):
        (folder := tmp_path / f"node{node}").mkdir()
        command = [
            sys.executable,
            *TORCHRUN,
            port,
            "--nnodes=2",
            f"--node-rank={node}",
            Path(__file__).parents[1] / "support" / "distributed_job.py",
            tmp_path,
            "die",
        ]
        env = os.environ | {"FASTLM_CACHE": str(folder / "cache")}
        nodes.append(
            subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        )
    try:
        outputs = [node.communicate(timeout=200) for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    assert Path("rank0.pt").exists() and Path("rank1.pt").exists(), [err[-3000:] for _, err in outputs]
    assert all(node.returncode for node in nodes)
    one, (first, second) = scenarios(1), (torch.load(f"rank{rank}.pt") for rank in range(2))
    assert [sorted(a + b) for a, b in zip(*(strip(rank["rows"]) for rank in (first, second)), strict=True)] == [
        sorted(step) for step in strip(one["rows"])
    ]
    assert first["exchanges"] == [0] * len(one["rows"])
    for rank in (first, second):
        for key in ("weights", "uneven", "pairs", "sharded"):
            torch.testing.assert_close(rank[key], one[key], atol=1e-5, rtol=1e-4, check_device=False)
        for key in ("figures", "uneven figures", "sharded figures"):
            assert rank[key] == pytest.approx(one[key], rel=1e-5)
        assert rank["pairs figures"] == pytest.approx(one["pairs figures"], abs=1e-5)
        torch.testing.assert_close(rank["simpo"], one["simpo"], atol=1e-5, rtol=1e-3)
        assert rank["simpo figures"] == pytest.approx(one["simpo figures"], abs=1e-4)
        assert rank["tuned"] == pytest.approx([first["tuned"][1]] * 2)
        assert same(rank["grpo"], first["grpo"])
        assert rank["sharded text"] == one["sharded text"]
        assert same(rank["straight"], rank["resumed"]) and rank["suggestion"] == first["suggestion"]
    assert "valid_loss" in outputs[0][0] and os.listdir("node1") == ["cache"]
    assert all(line.startswith("[Gloo]") for line in outputs[1][0].splitlines())  # torch 2.8 prints that


def strip(steps):
    return [[[i for i in row if i >= 0] for row in step] for step in steps]


def test_the_command_line_under_torchrun():
    write({"a.txt": TEXT})
    flags = "train corpus --new-model tiny --out out --steps 3 --seq-len 16 --checkpoint-every 2".split()
    done = python(*TORCHRUN, free_port(), "--nproc-per-node=2", "-m", "fastlm", *flags)
    assert done.stdout.count("perplexity") == 1 == len(list(Path("cache").rglob("*.pack"))) and load_lm("out").generate(
        "a", 2
    ).startswith("a")
    assert "Warning" not in done.stderr


SHARDED = """
import torch
from helpers import *
from fastlm import CheckpointCallback, train_tokenizer
from fastlm.runtime.distributed import local_shard

def fit(*cbs):
    learn = learner(loaders(train_tokenizer([TEXT], 300), device="cpu"), settings={"resid_pdrop": 0.2}, shard=True)
    learn.fit_steps(6, cbs=list(cbs))
    return learn

with pytest.raises(RuntimeError, match="crash"):
    fit(CheckpointCallback("run", 2), Fail(3))
resumed, straight = fit(CheckpointCallback("run", 2), Fail(4)), fit()
for ours, theirs in zip(resumed.model.parameters(), straight.model.parameters()):
    assert torch.equal(local_shard(ours), local_shard(theirs)) and local_shard(ours).numel() == ours.numel() / 2
resumed.save_pretrained("out")
Path("loss.txt").write_text(str(resumed.evaluate(TEXT).loss))
"""


def test_a_sharded_fit_under_accelerate_resumes_exactly_and_saves_a_plain_folder():
    Path("job.py").write_text(SHARDED)
    launch = (
        f"-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {free_port().split('=')[1]}"
    )
    paths = os.pathsep.join([str(Path(__file__).parents[1] / "support"), *sys.path])
    python(*launch.split(), "job.py", env=os.environ | {"PYTHONPATH": paths})
    assert len(list(Path("run").glob("*.shards"))) == 2
    for folder in ("out", "run"):
        assert load_lm(folder).evaluate(TEXT).loss == pytest.approx(float(Path("loss.txt").read_text()), abs=1e-5)
