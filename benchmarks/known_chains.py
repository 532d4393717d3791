"""Small chains whose mixing is known from theory, for calibrating the diagnostics.

Each function returns draws of shape (chain, draw, parameter).
"""

from collections.abc import Callable

import numpy as np
from scipy import signal

from pymc_vb import finite

type Elementwise = Callable[[np.ndarray], np.ndarray]

SHAPE = (4, 1000)
WARMUP_STEP_COUNT = 500
FAULTS = (
    "One chain stuck in another mode",
    "One chain frozen",
    "One chain shifted by 0.5 sd",
    "One chain twice as wide",
    "All chains drift by 1 sd",
    "ESS 200",
)


def simulate_autoregression(
    rng: np.random.Generator, rho: float, size: int = 1, shape: tuple[int, int] = SHAPE
) -> np.ndarray:
    """Simulate stationary Gaussian AR(1) chains of unit variance."""
    noise = rng.standard_normal((size, *shape))
    noise[..., 1:] *= np.sqrt(1 - rho**2)
    return np.moveaxis(signal.lfilter([1], [1, -rho], noise), 0, -1)


def simulate_with_ess(rng: np.random.Generator, ess: float, size: int = 1) -> np.ndarray:
    """Simulate AR(1) chains whose effective sample size is `ess`."""
    autocorrelation_time = np.prod(SHAPE) / ess
    return simulate_autoregression(
        rng, (autocorrelation_time - 1) / (autocorrelation_time + 1), size
    )


def simulate_faulty_chains(
    rng: np.random.Generator, fault: str, ess: float = 4000, size: int = 1
) -> np.ndarray:
    """Simulate AR(1) chains with `fault`, one of `FAULTS`, in their first parameter."""
    draws = simulate_with_ess(rng, ess, size)
    x, is_first_chain = draws[..., 0], np.arange(SHAPE[0])[:, None] == 0
    variants = (
        x + 5 * is_first_chain,
        np.where(is_first_chain, x[0, 0], x),
        x + 0.5 * is_first_chain,
        x * (1 + is_first_chain),
        x + np.linspace(0, 1, SHAPE[1]),
        simulate_with_ess(rng, 200)[..., 0],
    )
    draws[..., 0] = variants[FAULTS.index(fault)]
    return draws


def simulate_slow_direction(
    rng: np.random.Generator, size: int, slow: float = 0.95, fast: float = 0.3
) -> np.ndarray:
    """Simulate a standard normal with autocorrelation `slow` along one random direction."""
    direction = rng.standard_normal(size)
    direction /= np.linalg.norm(direction)
    draws = simulate_autoregression(rng, fast, size)
    return draws + (simulate_autoregression(rng, slow) - draws @ direction[:, None]) * direction


def make_lazy(rng: np.random.Generator, draws: np.ndarray, a: float) -> np.ndarray:
    """Return the lazy version aI + (1 - a)P of the run `draws`."""
    moves = rng.random(draws.shape[:2]) >= a
    moves[:, 0] = False
    return np.take_along_axis(draws, moves.cumsum(axis=1)[:, :, None], axis=1)


def simulate_random_scan_gibbs(rng: np.random.Generator, r: float) -> np.ndarray:
    """Simulate random-scan Gibbs on a bivariate normal with correlation `r`."""
    state = rng.multivariate_normal([0, 0], [[1, r], [r, 1]], SHAPE[0])
    draws, chains = np.empty((*SHAPE, 2)), np.arange(SHAPE[0])
    for t, block in enumerate(rng.integers(2, size=SHAPE[::-1])):
        state[chains, block] = rng.normal(r * state[chains, 1 - block], np.sqrt(1 - r**2))
        draws[:, t] = state
    return draws


def simulate_example_9(
    rng: np.random.Generator, kernel: str, shape: tuple[int, int] = SHAPE
) -> np.ndarray:
    """Simulate the `kernel` of Example 9, "P1" or "P2", as printed."""
    example = finite.example_9(40, kernel)
    cumulative = getattr(example, kernel).toarray().cumsum(axis=1)
    state = rng.choice(len(example.law), shape[0], p=example.law)
    draws = np.empty((*shape, 1), int)
    for t, uniform in enumerate(rng.random(shape[::-1])):
        state = (cumulative[state] > uniform[:, None]).argmax(axis=1)
        draws[:, t, 0] = example.states[state]
    return draws


def simulate_metropolis_hastings(
    rng: np.random.Generator,
    logp: Elementwise,
    propose: Elementwise,
    logq: Callable[[np.ndarray, np.ndarray], np.ndarray],
    size: int,
) -> np.ndarray:
    """Simulate `size` runs on a scalar target, from 0.5. `logq(x, y)` is log q(x, y)."""
    x = np.full((SHAPE[0], size), 0.5)
    draws = np.empty((*SHAPE, size))
    with np.errstate(all="ignore"):
        for t in range(-WARMUP_STEP_COUNT, SHAPE[1]):
            y = propose(x)
            ratio = logp(y) - logp(x) + logq(y, x) - logq(x, y)
            x = np.where(np.log(rng.random(x.shape)) < ratio, y, x)
            draws[:, max(t, 0)] = x
    return draws


def simulate_normal_proposal(
    rng: np.random.Generator, logp: Elementwise, mean: Elementwise, sd: Elementwise, size: int
) -> np.ndarray:
    """Simulate Metropolis-Hastings with the proposal N(mean(x), sd(x)²)."""
    return simulate_metropolis_hastings(
        rng,
        logp,
        lambda x: mean(x) + sd(x) * rng.standard_normal(x.shape),
        lambda x, y: _compute_normal_logp(y, mean(x), sd(x)),
        size,
    )


def simulate_random_walk(rng: np.random.Generator, scale: float, size: int = 1) -> np.ndarray:
    """Simulate random-walk Metropolis on N(0, 1)."""
    return simulate_normal_proposal(rng, _compute_normal_logp, lambda x: x, lambda x: scale, size)


def compute_random_walk_gap(scale: float) -> float:
    """Return the gap of `simulate_random_walk`, from its kernel on a grid."""
    x, width = np.linspace(-7, 7, 401, retstep=True)
    q = width * np.exp(_compute_normal_logp(x, x[:, None], scale)) / np.sqrt(2 * np.pi)
    return finite.spectral_gap(finite.sub_metropolis(np.exp(_compute_normal_logp(x)), q))


def simulate_independence_sampler(
    rng: np.random.Generator, scale: float, size: int = 1
) -> np.ndarray:
    """Simulate the proposal N(0, scale²) on N(0, 1), which is variance bounding if scale ≥ 1."""
    return simulate_normal_proposal(rng, _compute_normal_logp, np.zeros_like, lambda x: scale, size)


def simulate_umid_mixture(rng: np.random.Generator, scale: float, size: int = 1) -> np.ndarray:
    """Simulate an equal mixture of the proposal N(0, scale²) and a random walk of scale 2.4."""

    def draw_proposal(x: np.ndarray) -> np.ndarray:
        noise = rng.standard_normal(x.shape)
        return np.where(rng.random(x.shape) < 0.5, scale * noise, x + 2.4 * noise)

    return simulate_metropolis_hastings(
        rng,
        _compute_normal_logp,
        draw_proposal,
        lambda x, y: np.logaddexp(
            _compute_normal_logp(y, 0, scale), _compute_normal_logp(y, x, 2.4)
        ),
        size,
    )


def simulate_cauchy_walk(rng: np.random.Generator, size: int = 1) -> np.ndarray:
    """Simulate a random walk of scale 2.4 on a Cauchy, which is not variance bounding."""
    return simulate_normal_proposal(rng, _compute_cauchy_logp, lambda x: x, lambda x: 2.4, size)


def simulate_cauchy_independence(rng: np.random.Generator, size: int = 1) -> np.ndarray:
    """Simulate an independence sampler for a Cauchy, from a Cauchy twice as wide."""
    return simulate_metropolis_hastings(
        rng,
        _compute_cauchy_logp,
        lambda x: 2 * rng.standard_cauchy(x.shape),
        lambda x, y: _compute_cauchy_logp(y / 2),
        size,
    )


def simulate_power_proposal(rng: np.random.Generator, b: float, size: int = 1) -> np.ndarray:
    """Simulate the proposal N(x, x^b) on Exp(1): variance bounding for b = 2, not for b > 2."""
    return simulate_normal_proposal(
        rng, lambda x: np.where(x > 0, -x, -np.inf), lambda x: x, lambda x: x ** (b / 2), size
    )


def simulate_langevin(rng: np.random.Generator, max_drift: float, size: int = 1) -> np.ndarray:
    """Simulate MALA with step 0.7 on exp(-x⁴): variance bounding if `max_drift` is finite."""
    step = 0.7

    def compute_proposal_mean(x: np.ndarray) -> np.ndarray:
        return x + np.clip(-2 * step**2 * x**3, -max_drift, max_drift)

    return simulate_normal_proposal(
        rng, lambda x: -(x**4), compute_proposal_mean, lambda x: step, size
    )


def _compute_normal_logp(
    x: np.ndarray, mean: np.ndarray | float = 0, sd: np.ndarray | float = 1
) -> np.ndarray:
    return -0.5 * ((x - mean) / sd) ** 2 - np.log(sd)


def _compute_cauchy_logp(x: np.ndarray) -> np.ndarray:
    return -np.log1p(x**2)
