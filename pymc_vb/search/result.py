"""The result of a search for modes."""

from dataclasses import dataclass, field

import numpy as np
from scipy import special

from pymc_vb.core.compiled import Matrix, Vector
from pymc_vb.core.config import SamplerConfig
from pymc_vb.search.mode import Mode

POOR_OVERLAP = 0.1  # overlap below which jumps may be too rare, and masses are unreliable
FAIR_OVERLAP = 0.5  # overlap above which two modes' components are not aligned
RELEVANT_FRACTION = 0.01  # minimum mass fraction of a mode that can require a ladder


@dataclass
class ModeSearchResult:
    """The components with non-negligible mass, labelled by mode in order of decreasing mass."""

    modes: list[Mode]
    #: The highest-density positions that the search reached, including any that `modes` omits.
    candidate_positions: Matrix
    angle_centres: Vector
    #: The kernels, and the transforms that define the coordinates of `modes` and the positions.
    config: SamplerConfig
    #: The number of dispersed starts that reached each label, out of `start_count`.
    visit_counts: list[int] = field(default_factory=lambda: [0])
    start_count: int = 0
    #: The Good-Turing estimate of the fraction of starts that would reach a new candidate.
    unseen_fraction: float = np.nan
    #: Whether a negligible fraction of the mass is unresolved.
    is_complete: bool = True
    #: The evaluations of the search, and their estimated microseconds.
    eval_count: int = 0
    cost: float = 0.0
    #: The number of leading labels that all chains have in common.
    shared_mode_count: int = 0
    #: The transitions in a draw for all chains, or 0 if each chain chooses its own.
    transitions: int = 0
    #: The spectral gap of one jump among the labels, or 0 if it was not measured.
    jump_rate: float = 0.0

    def draw_position(self, rng: np.random.Generator) -> Vector:
        """Return a random stored draw from one of `modes`, chosen with probability `weights`."""
        draws = self.modes[rng.choice(len(self.modes), p=self.weights)].draws
        return draws[rng.integers(len(draws))]

    @property
    def min_weights(self) -> Vector:
        """Return a lower bound on the mass fraction of each label."""
        masses, errors = np.array([(mode.log_mass, mode.uncertainty) for mode in self.modes]).T
        fractions = np.exp(masses - errors - special.logsumexp(masses + errors))
        return np.bincount([mode.label for mode in self.modes], fractions, len(self.visit_counts))

    @property
    def weights(self) -> Vector:
        """Return the estimated mass fraction of each component."""
        return special.softmax([mode.log_mass for mode in self.modes])
