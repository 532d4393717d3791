"""The location of the real data sets, which are stored and credited beside the notebooks."""

from pathlib import Path

DATA_DIRECTORY = Path(__file__).parents[1] / "notebooks" / "data"
