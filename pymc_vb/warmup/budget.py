"""Allocation of each chain's evaluation budget, `max_evals`."""

from dataclasses import dataclass
from math import ceil, inf

from pymc_vb.surrogate.mode_search import estimate_search_evals, get_min_search_evals

_START_EVALS = 30  # to find a start position
_EVALS_PER_AXIS = 8  # to check that the data bound a flat prior
_SEARCH_FRACTION = 0.85  # of the unreserved evaluations; the rest is for `initvals` and thinning
_RETRY_FACTOR = 3  # on an insufficient `search_evals`, for `recommended_max_evals`


@dataclass(frozen=True)
class Budget:
    """At most `max_evals` evaluations by each of `chains`, which each make `draws` draws."""

    max_evals: float = inf
    chains: int = 1
    draws: int = 1
    dimension: int = 1

    @property
    def _reserved_evals(self) -> int:
        return self.draws + _START_EVALS + _EVALS_PER_AXIS * self.dimension

    @property
    def search_evals(self) -> float:
        """The evaluation budget of the mode search, summed over `chains`."""
        return max(self.chains * (self.max_evals - self._reserved_evals) * _SEARCH_FRACTION, 0)

    @property
    def recommended_max_evals(self) -> int:
        """The value of `max_evals` to recommend if the current value is too small."""
        search_evals = max(_RETRY_FACTOR * self.search_evals, estimate_search_evals(self.dimension))
        return self._compute_max_evals(search_evals)

    def count_unreserved_evals(self, used: float) -> float:
        """Return `max_evals` minus `used` and the evaluations reserved for start-up and draws."""
        return self.max_evals - self._reserved_evals - used

    def _compute_max_evals(self, search_evals: float) -> int:
        return self._reserved_evals + ceil(search_evals / _SEARCH_FRACTION / self.chains)

    def check_minimum(self) -> None:
        """Raise ValueError if `max_evals` is below the minimum that the search requires."""
        if self.max_evals < (
            minimum := self._compute_max_evals(get_min_search_evals(self.dimension))
        ):
            raise ValueError(
                f"max_evals={self.max_evals} is too small to start with: {self.chains} chains of "
                f"{self.draws} draws in {self.dimension} dimensions need at least {minimum} calls "
                f"each, and a whole search about {self.recommended_max_evals}. Raise it, or ask "
                "for fewer draws."
            )
