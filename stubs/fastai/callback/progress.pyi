from collections.abc import Callable
from typing import TextIO

from fastai.callback.core import Callback

class ProgressCallback(Callback): ...

class CSVLogger(Callback):
    append: bool
    file: TextIO
    old_logger: Callable[..., object]
