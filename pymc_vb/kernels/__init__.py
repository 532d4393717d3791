"""Kernel plugins: transitions composed with HMC. See `core.kernel` for the interface."""

from pymc_vb.core.kernel import Kernel
from pymc_vb.kernels import (
    coloured_sweep,
    complement,
    count_gradient,
    count_shift,
    directional,
    hidden_chain,
    single_site,
    table_swap,
)

#: Every kernel type, in the order of application.
KERNELS: list[type[Kernel]] = [
    single_site.SingleSiteKernel,
    hidden_chain.HiddenChainKernel,
    coloured_sweep.ColouredSweepKernel,
    complement.ComplementKernel,
    count_shift.CountShiftKernel,
    table_swap.TableSwapKernel,
    count_gradient.CountGradientKernel,
    directional.DirectionalKernel,
]
