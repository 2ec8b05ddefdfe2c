"""Fine-tune Hugging Face causal language models with fastai"""

__version__ = "0.1.0"

import warnings as _warnings
from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

import wrapt as _wrapt

# Names load on first use, so that `fastlm --help` does not wait for torch.
_HOMES = {
    "CausalLM": "_lm",
    "CausalLMBlock": "_data",
    "CausalLMDataLoaders": "_data",
    "CheckpointCallback": "_checkpoint",
    "GRUConfig": "_gru",
    "ParentSplitter": "_files",
    "SampleCallback": "_samples",
    "cache_size": "_store",
    "causal_lm_learner": "_factory",
    "clear_cache": "_store",
    "gpt2_config": "_models",
    "load_lm": "_lm",
    "train_tokenizer": "_train_tokenizer",
}
__all__ = list(_HOMES)

if _TYPE_CHECKING:
    from ._checkpoint import CheckpointCallback as CheckpointCallback
    from ._data import CausalLMBlock as CausalLMBlock
    from ._data import CausalLMDataLoaders as CausalLMDataLoaders
    from ._factory import causal_lm_learner as causal_lm_learner
    from ._files import ParentSplitter as ParentSplitter
    from ._gru import GRUConfig as GRUConfig
    from ._lm import CausalLM as CausalLM
    from ._lm import load_lm as load_lm
    from ._models import gpt2_config as gpt2_config
    from ._samples import SampleCallback as SampleCallback
    from ._store import cache_size as cache_size
    from ._store import clear_cache as clear_cache
    from ._train_tokenizer import train_tokenizer as train_tokenizer


def _load(module: str) -> _Any:
    # On import, fastai scripts two activations and the hub looks for widgets that we do not use. Both warn.
    _warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated|IProgress not found")
    ours = _warnings.filters[0]
    try:
        return _import_module(f"fastlm.{module}")
    finally:
        _warnings.filters = [rule for rule in _warnings.filters if rule is not ours]


def __getattr__(name: str) -> _Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fastlm' has no attribute {name!r}")
    globals()[name] = value = getattr(_load(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


# After `import fastlm`, transformers' Auto classes know the GRU, whichever of the two was imported first.
_wrapt.register_post_import_hook(lambda _: _import_module("fastlm._gru"), "transformers")
