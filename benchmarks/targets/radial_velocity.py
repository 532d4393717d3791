"""Planets on circular orbits, fitted to a star's radial velocities, and their exact posterior."""

from dataclasses import dataclass
from numbers import Integral

import numpy as np
import pandas as pd
import pymc as pm
from scipy import signal, special, stats

from benchmarks.datasets import DATA_DIRECTORY

COLUMNS = ["time_days", "rv_m_s", "rv_err_m_s"]
_MIN_ROW_COUNT = 4  # one more than a sinusoid and an offset fit exactly
_MAX_PERIOD_PAIR_COUNT = 25e6  # bounds the memory of the quadrature for two planets


@dataclass(frozen=True)
class Priors:
    """A log-uniform period in days; normal coefficients and half-normal jitter in m/s."""

    min_period: float = 2.0
    max_period: float = 100.0
    amplitude_sd: float = 10.0
    jitter_sd: float = 5.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 < value < np.inf:
                raise ValueError(f"{name} must be a finite number > 0, got {value}.")
        if self.min_period >= self.max_period:
            raise ValueError(f"min_period must be less than max_period, got {self}.")


PRIORS = Priors()


def load_k2_24() -> pd.DataFrame:
    """Load the 32 velocities of K2-24 (Petigura et al., 2016), with centred times."""
    data = pd.read_csv(DATA_DIRECTORY / "rv_k2_24.csv")
    return data.assign(time_days=data.time_days - data.time_days.mean())


def extract_columns(data: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Validate `data`, and return its centred times, velocities and quoted errors."""
    if not isinstance(data, pd.DataFrame):
        raise TypeError(f"data must be a DataFrame with {COLUMNS}, got {type(data).__name__}.")
    if missing := [name for name in COLUMNS if name not in data]:
        raise ValueError(f"data has no column {missing}. It needs {COLUMNS}.")
    if len(data) < _MIN_ROW_COUNT:
        raise ValueError(f"data needs at least {_MIN_ROW_COUNT} rows, got {len(data)}.")
    for name in COLUMNS:
        if data[name].dtype.kind not in "iuf":
            raise TypeError(f"{name} must hold numbers, got {data[name].dtype}.")
        if (is_invalid := ~np.isfinite(data[name].to_numpy(float))).any():
            raise ValueError(f"{name} is missing or infinite in row {data.index[is_invalid][0]}.")
    time, velocity, error = data[COLUMNS].to_numpy(float).T
    if (error <= 0).any():
        raise ValueError(f"rv_err_m_s is not positive in row {data.index[error <= 0][0]}.")
    if np.ptp(time) == 0:
        raise ValueError("time_days is the same in every row, so there is no period to find.")
    return time - time.mean(), velocity, error


def build_orbit_model(
    data: pd.DataFrame, planet_count: int = 1, jitter: bool = True, priors: Priors = PRIORS
) -> pm.Model:
    """Build an offset plus a sinusoid per planet. `jitter` adds noise to the quoted errors.

    `coef` holds each planet's sine and cosine coefficients, and then the offset. The planets are
    exchangeable, and `period` is a vector if there are several.
    """
    if not isinstance(planet_count, Integral) or planet_count < 0:
        raise ValueError(f"planet_count must be an integer ≥ 0, got {planet_count!r}.")
    time, velocity, error = extract_columns(data)
    if abs(velocity.mean()) > 5 * priors.amplitude_sd:
        raise ValueError(
            f"The mean velocity is {velocity.mean():.0f} m/s, far outside the offset's prior. "
            "Subtract the star's own velocity, or raise amplitude_sd."
        )
    with pm.Model() as model:
        periods = []
        if planet_count:
            bounds, shape = (
                np.log([priors.min_period, priors.max_period]),
                (planet_count,) * (planet_count > 1),
            )
            log_period = pm.Uniform("log_period", *bounds, shape=shape)
            period = pm.Deterministic("period", pm.math.exp(log_period))
            periods = [period[k] for k in range(planet_count)] if shape else [period]
        coef = pm.Normal("coef", 0, priors.amplitude_sd, shape=2 * planet_count + 1)
        mean = coef[-1]
        for k, days in enumerate(periods):
            phase = 2 * np.pi * time / days
            mean += coef[2 * k] * pm.math.sin(phase) + coef[2 * k + 1] * pm.math.cos(phase)
        jitter_sd = pm.HalfNormal("jitter", priors.jitter_sd) if jitter else 0.0
        pm.Normal("rv", mean, pm.math.sqrt(error**2 + jitter_sd**2), observed=velocity)
    return model


def compute_periodogram(data: pd.DataFrame, priors: Priors = PRIORS) -> pd.Series:
    """Return the Lomb-Scargle power (fraction of variance explained), by period in days."""
    time, velocity, error = extract_columns(data)
    period = np.exp(_build_log_period_grid(time, priors))
    power = signal.lombscargle(
        time, velocity, 2 * np.pi / period, normalize=True, weights=error**-2, floating_mean=True
    )
    return pd.Series(power, pd.Index(period, name="period"), name="power")


def fit_initial_values(data: pd.DataFrame, priors: Priors = PRIORS) -> dict[str, np.ndarray]:
    """Return one planet's least-squares orbit at the periodogram's maximum, as initial values."""
    time, velocity, error = extract_columns(data)
    period = (
        compute_periodogram(data, priors).iloc[1:-1].idxmax()
    )  # the ends have no unconstrained value
    design = _build_design_matrices(time, np.array([1 / period]))[0]
    coef = np.linalg.lstsq((design / error).T, velocity / error)[0]
    return {"log_period": np.log(period), "coef": coef}


def compute_linear_evidence(
    design: np.ndarray, y: np.ndarray, noise_variance: np.ndarray, prior_sd: float
) -> np.ndarray:
    """Return log p(y) for stacked (coefficient, row) designs, with normal coefficient priors."""
    scaled = design / noise_variance
    precision = scaled @ design.swapaxes(-1, -2) + np.eye(design.shape[-2]) / prior_sd**2
    projection = scaled @ y
    explained = (projection * np.linalg.solve(precision, projection[..., None])[..., 0]).sum(-1)
    null_log_likelihood = stats.norm.logpdf(y, 0, np.sqrt(noise_variance)).sum()
    return null_log_likelihood + (explained - np.linalg.slogdet(precision * prior_sd**2)[1]) / 2


def compute_log_period_density(
    data: pd.DataFrame, jitter: bool = True, priors: Priors = PRIORS
) -> tuple[np.ndarray, np.ndarray]:
    """Return a grid of one planet's log periods, and their log joint density with `data`."""
    time, velocity, error = extract_columns(data)
    grid = _build_log_period_grid(time, priors)
    design = _build_design_matrices(time, np.exp(-grid))
    by_jitter = [
        compute_linear_evidence(design, velocity, error**2 + jitter_sd**2, priors.amplitude_sd)
        + log_weight
        for jitter_sd, log_weight in _build_jitter_quadrature(jitter, priors)
    ]
    return grid, special.logsumexp(by_jitter, axis=0) - np.log(grid[-1] - grid[0])


def compute_log_evidence(
    data: pd.DataFrame, planet_count: int = 1, jitter: bool = True, priors: Priors = PRIORS
) -> float:
    """Return log p(data) under `build_orbit_model` with up to two planets, by quadrature."""
    if planet_count not in (0, 1, 2):
        raise ValueError(f"Quadrature is for 0, 1 or 2 planets, got {planet_count!r}.")
    if planet_count == 1:
        grid, log_joint = compute_log_period_density(data, jitter, priors)
        return float(special.logsumexp(log_joint) + np.log(grid[1] - grid[0]))
    time, velocity, error = extract_columns(data)

    def compute_conditional_evidence(variance: np.ndarray) -> float:
        if planet_count == 2:
            return _compute_two_planet_evidence(time, velocity, variance, priors)
        offset = np.ones((1, time.size))
        return float(compute_linear_evidence(offset, velocity, variance, priors.amplitude_sd))

    terms = [
        compute_conditional_evidence(error**2 + jitter_sd**2) + weight
        for jitter_sd, weight in _build_jitter_quadrature(jitter, priors)
    ]
    return float(special.logsumexp(terms))


def _build_log_period_grid(time: np.ndarray, priors: Priors) -> np.ndarray:
    """Return a grid with at least 40 points per cycle of phase change at `priors.min_period`."""
    low, high = np.log([priors.min_period, priors.max_period])
    return np.linspace(
        low, high, max(8001, int(40 * (high - low) * np.ptp(time) / priors.min_period))
    )


def _build_design_matrices(time: np.ndarray, frequency: np.ndarray) -> np.ndarray:
    phase = 2 * np.pi * np.outer(frequency, time)
    return np.stack([np.sin(phase), np.cos(phase), np.ones_like(phase)], axis=1)


def _build_jitter_quadrature(jitter: bool, priors: Priors) -> list[tuple[float, float]]:
    """Build the midpoint rule over the jitter's prior, as values and log weights."""
    if not jitter:
        return [(0.0, 0.0)]
    width = priors.jitter_sd / 12
    values = width * (np.arange(48) + 0.5)
    weights = width * stats.halfnorm.pdf(values, scale=priors.jitter_sd)
    return list(zip(values, np.log(weights), strict=True))


def _compute_two_planet_evidence(
    time: np.ndarray, velocity: np.ndarray, variance: np.ndarray, priors: Priors
) -> float:
    """Sum over pairs of frequencies. For each first planet, the second is a 2 × 2 problem."""
    low, high, sd = 1 / priors.max_period, 1 / priors.min_period, priors.amplitude_sd
    edges = np.linspace(low, high, max(100, int(12 * (high - low) * np.ptp(time))))
    if edges.size**2 > _MAX_PERIOD_PAIR_COUNT:
        raise ValueError("The data spans too many cycles for quadrature over two periods.")
    design = _build_design_matrices(time, (edges[1:] + edges[:-1]) / 2)
    log_prior = np.log(np.diff(np.log(edges)) / np.log(high / low))
    first = compute_linear_evidence(design, velocity, variance, sd) + log_prior

    # By Woodbury's identity, u'C⁻¹v = u'N⁻¹v - (Ru)'(Rv), where C adds the first planet to N.
    scaled = design / variance
    cholesky = np.linalg.cholesky(scaled @ design.swapaxes(1, 2) + np.eye(3) / sd**2)
    reducer = np.linalg.solve(cholesky, scaled).reshape(-1, time.size)
    vectors = design[:, 0], design[:, 1], velocity[None]
    reduced = [(reducer @ v.T).reshape(len(design), 3, -1) for v in vectors]
    ss, sc, cc, sy, cy = (
        (vectors[i] * vectors[j] / variance).sum(1) - (reduced[i] * reduced[j]).sum(1)
        for i, j in [(0, 0), (0, 1), (1, 1), (0, 2), (1, 2)]
    )
    ss, cc = ss + sd**-2, cc + sd**-2
    determinant = ss * cc - sc**2
    explained = (cc * sy**2 - 2 * sc * sy * cy + ss * cy**2) / determinant
    second = (explained - np.log(determinant * sd**4)) / 2 + log_prior
    return float(special.logsumexp(first[:, None] + second))
