"""PyMC step methods."""

from pymc_vb.steps.distributed import sample_distributed
from pymc_vb.steps.langevin import Langevin
from pymc_vb.steps.lazy import Lazy
from pymc_vb.steps.random_scan import RandomScan
from pymc_vb.steps.sub_metropolis import SubMetropolis, power_proposal
from pymc_vb.steps.tahmc import TAHMC
from pymc_vb.steps.umid import UMIDMetropolis

__all__ = [
    "TAHMC",
    "Langevin",
    "Lazy",
    "RandomScan",
    "SubMetropolis",
    "UMIDMetropolis",
    "power_proposal",
    "sample_distributed",
]
