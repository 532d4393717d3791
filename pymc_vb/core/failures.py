"""Classification of a density's exceptions into rejections and fatal errors."""

import traceback
from pathlib import Path
from types import FrameType

import numpy as np

_LIBRARIES = ("numba", "numpy", "pytensor", "scipy")
_NON_FINITE_MESSAGES = ("infs or NaNs", "NaN to integer")  # SciPy's messages on overflow


def is_numerical_error(error: BaseException) -> bool:
    """Return whether `error` reports a numerical failure, such as a singular matrix.

    An exception whose traceback includes user code is never numerical.
    """
    if not all(_is_library_frame(frame) for frame, _ in traceback.walk_tb(error.__traceback__)):
        return False
    overflowed = isinstance(error, ValueError) and any(
        text in str(error) for text in _NON_FINITE_MESSAGES
    )
    return overflowed or isinstance(error, np.linalg.LinAlgError | ArithmeticError)


def _is_library_frame(frame: FrameType) -> bool:
    if module := frame.f_globals.get("__name__"):
        return module.partition(".")[0] in _LIBRARIES
    # numba synthesises a frame for compiled code, with only its file, and generated code has none.
    file = frame.f_code.co_filename
    return file.startswith("<") or not set(Path(file).parts).isdisjoint(_LIBRARIES)
