from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

class TfmdDL:
    bs: int
    n: int
    shuffle: bool
    device: torch.device
    pin_memory: bool
    after_batch: Any  # a Pipeline
    fake_l: Any
    def __init__(self, dataset: object, **settings: object) -> None: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[tuple[Tensor, ...]]: ...

def __getattr__(name: str) -> Any: ...
