from fastai.callback.core import Callback

class TrackerCallback(Callback):
    monitor: str
    comp: object
    min_delta: float

class EarlyStoppingCallback(TrackerCallback):
    def __init__(self, monitor: str, comp: object, patience: int) -> None: ...

class SaveModelCallback(TrackerCallback): ...
class ReduceLROnPlateau(TrackerCallback): ...
