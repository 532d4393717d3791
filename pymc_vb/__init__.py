"""Step methods and diagnostics for PyMC that get multimodal posteriors right."""

import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any

with warnings.catch_warnings():  # parts of SciPy add filters as they load
    from pymc_vb import finite
    from pymc_vb.analysis.bounding import variance_bounding
    from pymc_vb.analysis.comparison import compare_evidence
    from pymc_vb.analysis.diagnosis import diagnose
    from pymc_vb.analysis.evidence import log_evidence
    from pymc_vb.analysis.extension import extend
    from pymc_vb.analysis.relabelled import relabel
    from pymc_vb.analysis.selection import mode_labels, select_mode
    from pymc_vb.batch.result import Batch
    from pymc_vb.batch.sampling import sample_batch
    from pymc_vb.diagnostics.convergence import icc
    from pymc_vb.diagnostics.gap import spectral_gap
    from pymc_vb.diagnostics.mode_table import modes
    from pymc_vb.diagnostics.report import Report
    from pymc_vb.diagnostics.stationarity import geweke
    from pymc_vb.diagnostics.variance import asymptotic_variance
    from pymc_vb.processes.forecasting import forecast
    from pymc_vb.processes.process import MarkovProcess
    from pymc_vb.steps import (
        TAHMC,
        Langevin,
        Lazy,
        RandomScan,
        SubMetropolis,
        UMIDMetropolis,
        power_proposal,
        sample_distributed,
    )

if TYPE_CHECKING:
    from pymc_vb.plots import plot_icc, plot_ladder, plot_mode_pairs, plot_modes, plot_spectrum

__all__ = [
    "TAHMC",
    "Batch",
    "Langevin",
    "Lazy",
    "MarkovProcess",
    "RandomScan",
    "Report",
    "SubMetropolis",
    "UMIDMetropolis",
    "asymptotic_variance",
    "compare_evidence",
    "diagnose",
    "extend",
    "finite",
    "forecast",
    "geweke",
    "icc",
    "log_evidence",
    "mode_labels",
    "modes",
    "plot_icc",
    "plot_ladder",
    "plot_mode_pairs",
    "plot_modes",
    "plot_spectrum",
    "power_proposal",
    "relabel",
    "sample_batch",
    "sample_distributed",
    "select_mode",
    "spectral_gap",
    "variance_bounding",
]


def __getattr__(name: str) -> Any:
    # The plots load ArviZ's plotting, which is too slow for every import.
    if name in __all__:
        return getattr(import_module("pymc_vb.plots"), name)
    raise AttributeError(f"module 'pymc_vb' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
