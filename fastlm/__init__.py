"""Fine-tune Hugging Face causal language models with fastai"""

__version__ = "0.3.0"

import warnings as _warnings
from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

import wrapt as _wrapt

from .upgrades.old_paths import register_old_paths as _register_old_paths

# Names load on first use, so that `fastlm --help` does not wait for torch.
_HOMES = {
    "CausalLM": "lm.causal_lm",
    "CausalLMBlock": "data.dataloaders",
    "CausalLMDataLoaders": "data.dataloaders",
    "CausalLMLearner": "train.learner",
    "ChatBlock": "data.dataloaders",
    "CheckpointCallback": "train.checkpoint",
    "DPO": "objectives.dpo",
    "Distill": "objectives.distill",
    "Evaluation": "lm.evaluation",
    "GRPO": "objectives.grpo",
    "GRUConfig": "models.gru_config",
    "Graded": "train.metrics",
    "Grades": "grades.grades",
    "MicroBatch": "objectives.objective",
    "Objective": "objectives.objective",
    "ParentSplitter": "text.splits",
    "Report": "data.report",
    "Review": "review.page",
    "SampleCallback": "train.sampling",
    "Score": "lm.token_scores",
    "cache_size": "tokens.cache",
    "causal_lm_learner": "train.factory",
    "chrf": "grades.graders",
    "clear_cache": "tokens.cache",
    "compare_lms": "lm.causal_lm",
    "exact_match": "grades.graders",
    "gpt2_config": "models.new_models",
    "load_lm": "lm.causal_lm",
    "same_json": "grades.graders",
    "same_number": "grades.graders",
    "token_f1": "grades.graders",
    "train_tokenizer": "tokens.training",
}
__all__ = list(_HOMES)
# An export names these and the public ones, and no module, so any of them may move. None may be renamed.
_EXPORTED = _HOMES | {
    "GRUBody": "models.gru",
    "GRUForCausalLM": "models.gru",
    "Gelu": "kernels.layers",
    "ModelNotes": "models.notes",
    "Provenance": "saving.provenance",
    "Sampler": "kernels.loss",
    "Source": "models.notes",
    "cpu_linear": "kernels.layers",
    "dropout": "kernels.dropout",
    "rms_norm": "kernels.layers",
}

if _TYPE_CHECKING:
    from .data.dataloaders import CausalLMBlock as CausalLMBlock
    from .data.dataloaders import CausalLMDataLoaders as CausalLMDataLoaders
    from .data.dataloaders import ChatBlock as ChatBlock
    from .data.report import Report as Report
    from .grades.graders import chrf as chrf
    from .grades.graders import exact_match as exact_match
    from .grades.graders import same_json as same_json
    from .grades.graders import same_number as same_number
    from .grades.graders import token_f1 as token_f1
    from .grades.grades import Grades as Grades
    from .lm.causal_lm import CausalLM as CausalLM
    from .lm.causal_lm import compare_lms as compare_lms
    from .lm.causal_lm import load_lm as load_lm
    from .lm.evaluation import Evaluation as Evaluation
    from .lm.token_scores import Score as Score
    from .models.gru_config import GRUConfig as GRUConfig
    from .models.new_models import gpt2_config as gpt2_config
    from .objectives.distill import Distill as Distill
    from .objectives.dpo import DPO as DPO
    from .objectives.grpo import GRPO as GRPO
    from .objectives.objective import MicroBatch as MicroBatch
    from .objectives.objective import Objective as Objective
    from .review.page import Review as Review
    from .text.splits import ParentSplitter as ParentSplitter
    from .tokens.cache import cache_size as cache_size
    from .tokens.cache import clear_cache as clear_cache
    from .tokens.training import train_tokenizer as train_tokenizer
    from .train.checkpoint import CheckpointCallback as CheckpointCallback
    from .train.factory import causal_lm_learner as causal_lm_learner
    from .train.learner import CausalLMLearner as CausalLMLearner
    from .train.metrics import Graded as Graded
    from .train.sampling import SampleCallback as SampleCallback


def _load(module: str) -> _Any:
    # On import, fastai scripts two activations and the hub looks for widgets that we do not use. Both warn.
    _warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated|IProgress not found")
    ours = _warnings.filters[0]
    try:
        return _import_module(f"fastlm.{module}")
    finally:
        _warnings.filters = [rule for rule in _warnings.filters if rule is not ours]


def _exported(name: str) -> _Any:
    "The one function of ours that an export names."
    if name not in _EXPORTED:
        raise AttributeError(f"This export needs {name}, from a later fastlm. Upgrade fastlm.")
    return getattr(_load(_EXPORTED[name]), name)


def __getattr__(name: str) -> _Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fastlm' has no attribute {name!r}")
    globals()[name] = value = getattr(_load(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def _register_gru(auto: _Any) -> None:
    config = _import_module("fastlm.models.gru_config").GRUConfig
    auto.AutoConfig.register(config.model_type, config, exist_ok=True)


_register_old_paths()

# After `import fastlm`, transformers' Auto classes know the GRU, whichever of the two was imported first.
_wrapt.register_post_import_hook(_register_gru, "transformers.models.auto.configuration_auto")
