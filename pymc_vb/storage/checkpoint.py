"""A directory from which a terminated run resumes, with its seed and every density evaluation.

A run is determined by its seed, so the next run repeats the same evaluations and reads their
results from the journal. No sampler state is saved.
"""

import json
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from filelock import FileLock

from pymc_vb.core.target import Target
from pymc_vb.density.density import Density
from pymc_vb.density.digest import are_digests_comparable, hash_value
from pymc_vb.storage.journal import Journal, raise_corrupt_checkpoint, read_records

MAX_COORDINATE_COUNT = 200  # each coordinate takes up to 16 bytes for each evaluation
VERIFIED_RECORD_COUNT = 3  # records that are evaluated again, since a Python Op has no digest
LOGP_TOLERANCE = 1e-9  # relative and absolute, between a stored and a repeated evaluation


@cache
def get_build_version() -> str:
    """Return the package version with a digest of its sources, which determine a run's draws."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return f"{version('pymc_vb')}+{hash_value([path.read_bytes() for path in sources])[:12]}"


class Checkpoint:
    """The checkpoint directory at `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self._journal: Journal | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_journal": None}

    def open_directory(self, density: Density) -> None:
        """Create the directory for `density`, or raise if its stored model or build differs."""
        density.reload_data()
        if density.others or density.layout.size > MAX_COORDINATE_COUNT:
            raise ValueError(
                f"A checkpoint needs TAHMC to sample all of the model's variables, with at most "
                f"{MAX_COORDINATE_COUNT} entries in all. Leave checkpoint out; a run that is saved "
                "with trace=ZarrTrace(...) can be given to warm_start instead."
            )
        label = {
            "version of pymc_vb": get_build_version(),
            "model": {block.name: list(block.shape) for block in density.layout.blocks},
            "kind of density": ["gradient-free", "with a gradient"][density.target.has_gradient],
        }
        is_unrelated = any(self.path.glob("*")) and not self._get_path("label").exists()
        if self.path.is_file() or is_unrelated:
            raise ValueError(f"{self.path} is not a checkpoint. Give a new or an empty directory.")
        self.path.mkdir(parents=True, exist_ok=True)
        stored = self._set_default("label", label | {"model_digest": density.model_digest})
        for name, value in label.items():
            if stored.get(name) != value:
                self._raise_mismatch(
                    f"another {name}: {stored.get(name)}, where this run has {value}"
                )
        if not are_digests_comparable(stored["model_digest"], density.model_digest):
            self._raise_mismatch("another version of PyMC or PyTensor")
        if stored["model_digest"] != density.model_digest:
            self._raise_mismatch("other data or another model: its model_digest differs")
        self._verify_records(density)
        self._journal = None

    def _verify_records(self, density: Density) -> None:
        size, records = density.layout.size, read_records(self.path, density)
        records = records[np.isfinite(records[:, size])]
        rows = np.argsort(-records[:, size])[:: 1 + len(records) // VERIFIED_RECORD_COUNT]
        for record in records[rows]:
            logp = density.compute_logp(record[:size])
            if not np.isclose(logp, record[size], LOGP_TOLERANCE, LOGP_TOLERANCE):
                self._raise_mismatch(
                    f"other data or another model: a log density of {record[size]:.10g} is now "
                    f"{logp:.10g}"
                )

    def restore_generator(self, rng: np.random.Generator) -> np.random.Generator:
        """Return `rng` with the stored seed and state, after storing its own if none exist."""
        seed: Any = rng.bit_generator.seed_seq
        entropy = self._set_default("seed", np.asarray(seed.entropy, object).tolist())
        if entropy != np.asarray(seed.entropy, object).tolist():
            rng = np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=seed.spawn_key))
        name = "-".join(["chain", *map(str, seed.spawn_key)])
        rng.bit_generator.state = self._set_default(name, rng.bit_generator.state)
        return rng

    def get_journaled_target(self, density: Density) -> Target:
        """Return `density.target`, with each evaluation read from or appended to the journal."""
        if self._journal is None or not self._journal.is_open_for_target(density.target):
            self._journal = Journal(self.path, density)
        return self._journal.wrap_target()

    def _get_path(self, name: str) -> Path:
        return self.path / f"{name}.json"

    def _set_default(self, name: str, value: Any) -> Any:
        """Return the value stored under `name`, after storing `value` if there is none."""
        path = self._get_path(name)
        if not path.exists():
            with FileLock(self.path / "lock"):
                if not path.exists():
                    (temporary_path := self.path / "draft").write_text(json.dumps(value))
                    temporary_path.replace(path)
        try:
            stored = json.loads(path.read_text())
        except ValueError:
            raise_corrupt_checkpoint(path, "is truncated or is not JSON")
        return stored

    def _raise_mismatch(self, difference: str) -> NoReturn:
        raise ValueError(
            f"The checkpoint in {self.path} is of {difference}. It has not been modified. "
            "Give another directory, or delete that one to start again."
        )
