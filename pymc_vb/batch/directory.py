"""The saved fits of a batch: per fit, a netCDF file and then a JSON record."""

import json
import re
import tempfile
from collections.abc import Hashable
from hashlib import sha256
from pathlib import Path
from typing import Any

import xarray as xr

from pymc_vb.batch.fitter import serialise_run
from pymc_vb.batch.result import FitSummary

_MAX_PREFIX_LENGTH = 60  # characters of a name in its file name
_SUFFIX_LENGTH = 10  # hexadecimal digits, which separate names that differ in case or punctuation


def format_name(name: Hashable) -> str:
    """Return `name` as text, which is equal for Python and NumPy scalars."""
    return ", ".join(map(format_name, name)) if isinstance(name, tuple) else str(name)


def hash_name(name: Hashable) -> str:
    """Return a hexadecimal digest of `name`, which is the same in every process."""
    return sha256(format_name(name).encode()).hexdigest()


class BatchDirectory:
    """Reads and writes the fits in `path`."""

    def __init__(self, path: Any) -> None:
        self.path = Path(path).expanduser().absolute()

    def create_directory(self) -> None:
        """Create the directory `path`, and raise if runs cannot be saved in it."""
        try:
            serialise_run(xr.DataTree())
        except (ImportError, ValueError) as error:
            raise ImportError(
                'directory= saves runs as netCDF. Run pip install "h5netcdf[h5py]".'
            ) from error
        self.path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self.path).close()

    def get_run_path(self, name: Hashable) -> Path:
        """Return the path of the netCDF file of the fit `name`."""
        prefix = re.sub(r"[^A-Za-z0-9-]+", "_", format_name(name))[:_MAX_PREFIX_LENGTH]
        return self.path / f"{prefix}-{hash_name(name)[:_SUFFIX_LENGTH]}.nc"

    def read_record(self, name: Hashable) -> tuple[FitSummary, dict[str, str]] | None:
        """Return the summary and digests of the fit `name`, or None unless it was fully saved."""
        path = self.get_run_path(name)
        try:
            record = json.loads(path.with_suffix(".json").read_bytes())
            is_complete = path.stat().st_size == record["byte_count"]
        except (FileNotFoundError, ValueError):  # a file is missing or truncated
            return None
        return (FitSummary(**record["summary"]), record["digests"]) if is_complete else None

    def save_fit(
        self, name: Hashable, content: bytes, summary: FitSummary, digests: dict[str, str]
    ) -> Path:
        """Write the netCDF file `content` and its record, and return the file's path."""
        path = self.get_run_path(name)
        record = {"name": format_name(name), "byte_count": len(content), "digests": digests}
        path.with_suffix(".json").unlink(missing_ok=True)
        path.write_bytes(content)
        path.with_suffix(".json").write_text(json.dumps(record | {"summary": summary._asdict()}))
        return path
