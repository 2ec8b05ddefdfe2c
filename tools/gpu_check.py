"""Run the GPU tests and a short benchmark beside Trainer, and print a block to paste into an issue."""

import os
import platform
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from pydoc_data.topics import topics

import torch

root = Path(__file__).parents[1]
sys.path.insert(0, str(root))

from benchmarks.harness import compare, in_turn  # noqa: E402

if not torch.cuda.is_available():
    sys.exit("torch sees no GPU here. On Colab, choose one under Runtime, Change runtime type.")
print("Running the GPU tests, then the benchmark: about ten minutes.", file=sys.stderr)
command = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "--tb=line", "--disable-warnings"]
tests = subprocess.run(command, cwd=root, env=os.environ | {"FASTLM_TEST_GPU": "1"}, capture_output=True, text=True)
precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
print(f"```\n{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, {platform.platform()}")
print(*(f"{name} {version(name)}" for name in ("fastlm", "torch", "transformers", "fastai")), sep=", ")
print(*tests.stdout.splitlines()[-25:], f"\ndistilgpt2, {precision}, 8 × 512\n", sep="\n")
with tempfile.TemporaryDirectory() as data:
    Path(data, "tinyshakespeare.txt").write_text(
        "".join(topics.values()), encoding="ascii", errors="replace"
    )  # any text will do
    job = {"job": "contenders.train", "data": data, "precision": precision, "bs": 8, "seq_len": 512, "steps": 30}
    results = in_turn(2, {who: job | {"who": who} for who in ("fastlm", "trainer")})
for key in ("tokens/s", "peak_mb"):
    compare(results, key, "trainer")
print("```")
sys.exit(tests.returncode)
