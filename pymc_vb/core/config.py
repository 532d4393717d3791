"""The sampler configuration, which warm-up fits once for all modes."""

from typing import TYPE_CHECKING, NamedTuple

from pymc_vb.core.compiled import Matrix, Vector
from pymc_vb.core.sorting import Sorting
from pymc_vb.core.transform import FitStage, Transform

if TYPE_CHECKING:
    from pymc_vb.core.kernel import Kernel


class SamplerConfig(NamedTuple):
    """The kernels, and the map from a position to the model: `transforms` in order, then `sorting`.

    `bin_edges` has the edges of equally likely proposal bins for each continuous swept coordinate,
    and `strides` the proposal scale of each swept coordinate. None selects the prior's values.
    """

    kernels: tuple["Kernel", ...] = ()
    transforms: tuple[Transform, ...] = ()
    sorting: Sorting | None = None
    bin_edges: Matrix | None = None
    strides: Vector | None = None

    @property
    def is_mode_specific(self) -> bool:
        """Whether a transform or the proposal bins were fitted to the draws of one mode."""
        is_fitted = any(transform.stage != FitStage.AT_START for transform in self.transforms)
        return is_fitted or self.bin_edges is not None

    def remove_mode_specific_fits(self) -> "SamplerConfig":
        """Return a copy with only the AT_START transforms, and with `bin_edges` set to None."""
        kept = tuple(each for each in self.transforms if each.stage == FitStage.AT_START)
        return self._replace(transforms=kept, bin_edges=None)
