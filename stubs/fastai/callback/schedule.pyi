from collections.abc import Callable

from fastai.callback.core import Callback

class ParamScheduler(Callback):
    scheds: dict[str, Callable[[float], float]]
    hps: dict[str, list[float]]
    def __init__(self, scheds: dict[str, Callable[[float], float]]) -> None: ...

class LRFinder(ParamScheduler): ...

def SchedNo(start: float, end: float) -> Callable[[float], float]: ...
