"""The interface of kernel plugins: Markov transitions that are composed with HMC."""

from collections.abc import Sequence
from typing import Any, Self

from numba import types

from pymc_vb.core.compiled import Matrix, get_struct_type
from pymc_vb.core.components import Mixture
from pymc_vb.core.latent_block import LatentBlock
from pymc_vb.core.plugins import Plugin
from pymc_vb.core.state import State
from pymc_vb.core.structure import ModelStructure


class Kernel(Plugin):
    """A Markov transition, applied once in each local move.

    Its compiled function is `apply(parameters, state, mixture, row, beta) -> None`. It updates
    `row` of `state`, and must be reversible with respect to `compute_tempered_logp` at inverse
    temperature `beta`. It may overwrite PROPOSAL_ROW.
    """

    #: The expected number of density evaluations in one application.
    evaluation_count = 1
    #: Whether warm-up tuned this kernel, which is then reused instead of calling `build_kernels`.
    is_tuned = False

    @classmethod
    def get_signature(cls) -> Any:
        """Return the numba signature of the compiled function."""
        structs = cls.get_parameter_type(), get_struct_type(State), get_struct_type(Mixture)
        return types.none(*structs, types.int64, types.float64)

    @classmethod
    def build_kernels(cls, structure: ModelStructure, samples: Matrix | None) -> Sequence[Self]:
        """Return the kernels of this type that apply to `structure`, or an empty sequence.

        `samples` has pilot draws in the sampler's coordinates, or is None before the first pilot.
        """
        raise NotImplementedError

    def create_latent_block(self) -> LatentBlock | None:
        """Return this kernel's normalised conditional distribution, or None if it has none."""
        return None
