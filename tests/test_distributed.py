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
            Path(__file__).with_name("distributed_job.py"),
            tmp_path,
            "die",
        ]
        env = os.environ | {"FASTLM_CACHE": str(folder / "cache"), "CUDA_VISIBLE_DEVICES": ""}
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
        for key in ("weights", "uneven"):
            torch.testing.assert_close(rank[key], one[key], atol=1e-5, rtol=1e-4, check_device=False)
        for key in ("figures", "uneven figures"):
            assert rank[key] == pytest.approx(one[key], rel=1e-5)
        assert same(rank["straight"], rank["resumed"]) and rank["suggestion"] == first["suggestion"]
    assert "valid_loss" in outputs[0][0] and outputs[1][0] == "" and os.listdir("node1") == ["cache"]


def strip(steps):
    return [[[i for i in row if i >= 0] for row in step] for step in steps]


def test_the_command_line_under_torchrun():
    write({"a.txt": TEXT})
    flags = "train corpus --new-model tiny --out out --steps 3 --seq-len 16 --checkpoint-every 2".split()
    done = python(
        *TORCHRUN,
        free_port(),
        "--nproc-per-node=2",
        "-m",
        "fastlm",
        *flags,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    assert done.stdout.count("perplexity") == 1 == len(list(Path("cache").rglob("*.pack"))) and load_lm("out").generate(
        "a", 2
    ).startswith("a")
    assert "Warning" not in done.stderr
