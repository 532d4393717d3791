"""The recorded density evaluations, and the local models fitted to them."""

import numpy as np
from scipy import special

from pymc_vb.adaptation.context import WarmupContext
from pymc_vb.core.compiled import Matrix, Vector
from pymc_vb.core.progress import Progress
from pymc_vb.metrics.low_rank import build_dense_metric
from pymc_vb.parallel.tasks import TaskRunner
from pymc_vb.search.mode_set import NEGLIGIBLE_NATS
from pymc_vb.surrogate.design_points import (
    apply_trials,
    count_trial_evals,
    evaluate_logps,
    validate_local_model,
)
from pymc_vb.surrogate.emulator import Emulator, compute_memberships, restrict_to_regions
from pymc_vb.surrogate.local_model import LocalModel, get_design_size

BATCH_TASK_COUNT = 8  # tasks per batch of evaluations, for load balancing
MAX_MODEL_COUNT = 64  # local models in an emulator
CONVERGED_STREAK = 2  # consecutive passed rounds after which a model is not refined
_MAX_REJECTION = 0.12  # maximum rejected fraction of a model's proposals
_MAX_UNDERPREDICTION = 0.02  # maximum underpredicted fraction of its proposals
_MAX_OUTSIDE = 0.03  # maximum fraction of its proposals outside the bounding box
_HIGH_WEIGHT = 0.05  # mass fraction below which the three rate limits scale as 1/sqrt(weight)
_MAX_LIMIT_FACTOR = 5.0  # maximum factor on the three rate limits
_MAX_RESIDUAL = 0.25  # nats, above which more points would not improve a fit
_MIN_SPLIT_AGE = 4  # rounds before a model may be split
_MIN_INSIDE_FRACTION = 0.15  # of a model's design points, that its region must contain
_MIN_MASS_GAIN = 1.0  # log mass gain per round above which a negligible model is kept


class LocalModelSet:
    """Local models that are refined in rounds of parallel density evaluations."""

    def __init__(self, d: int) -> None:
        self.positions, self.logps = np.zeros((0, d)), np.zeros(0)
        self.models: list[LocalModel] = []
        self.point_count = get_design_size(d)

    @property
    def emulator(self) -> Emulator:
        """The piecewise density of the local models."""
        return Emulator(self.models)

    @property
    def weights(self) -> Vector:
        """The mass fraction of each model."""
        return special.softmax([model.log_mass for model in self.models])

    @property
    def dominant_model(self) -> LocalModel:
        """The model with the highest mass."""
        return max(self.models, key=lambda model: model.log_mass)

    @property
    def rejection_rate(self) -> float:
        """The fraction of proposals that the true density rejects."""
        return float(self.weights @ [model.rejection_rate for model in self.models])

    @property
    def has_coverage(self) -> bool:
        """Whether the mean `outside_rate` and `underprediction_rate` are within their limits."""
        rates = np.array([[m.outside_rate, m.underprediction_rate] for m in self.models])
        return bool((self.weights @ rates < (_MAX_OUTSIDE, 2 * _MAX_UNDERPREDICTION)).all())

    @property
    def unconverged_indices(self) -> list[int]:
        """The indices of the models that need another round, by decreasing mass."""
        order = np.argsort(-self.weights).tolist()
        return [k for k in order if self.models[k].pass_streak < CONVERGED_STREAK]

    def record_evals(self, positions: Matrix, logps: Vector) -> None:
        """Store the evaluated `positions` and their `logps`."""
        self.positions = np.vstack([self.positions, positions])
        self.logps = np.append(self.logps, logps)

    def add_models(
        self, context: WarmupContext, tasks: TaskRunner, maxima: dict[int, tuple[Vector, Vector]]
    ) -> Progress[None]:
        """Add a model for each of `maxima`, which maps a basin to a position and axis widths."""
        shape = self.point_count, context.dimension
        samples = [mean + sd * context.rng.standard_normal(shape) for mean, sd in maxima.values()]
        jobs = [(part,) for part in np.array_split(np.concatenate(samples), BATCH_TASK_COUNT)]
        logps = np.concatenate((yield from tasks.run_jobs(evaluate_logps, jobs)))
        self.record_evals(np.concatenate(samples), logps)
        triples = zip(maxima.items(), samples, logps.reshape(len(samples), -1), strict=True)
        for (basin, (centre, widths)), sample, values in triples:
            # A sample that ignores correlations has some points of very low density.
            if (kept := (values >= np.median(values)) & (values > -np.inf)).any():
                metric = build_dense_metric(np.diag(widths**2))
                self.models.append(LocalModel(centre, metric, sample[kept], values[kept], basin))
        if self.models:
            yield from self.refit_models(context, tasks)

    def fit_to_draws(
        self,
        context: WarmupContext,
        tasks: TaskRunner,
        draws: Matrix,
        logps: Vector,
        labels: np.ndarray,
    ) -> Progress[None]:
        """Fit models to `draws` and `logps`, starting with one model per value of `labels`."""
        self.record_evals(draws, logps)
        metric = build_dense_metric(np.eye(context.dimension) * np.finfo(float).eps)
        template = LocalModel(draws[0], metric, draws, logps)
        for subset in (labels == label for label in np.unique(labels)):
            model = template.replace_design_points(draws[subset], logps[subset])
            if model.metric is not metric:
                self.models.append(model)
        count, min_size = 0, 4 * self.point_count
        while count < len(self.models):
            yield from self.refit_models(context, tasks)
            parts = [
                p.split_region() if p.residual > _MAX_RESIDUAL and p.logps.size > min_size else [p]
                for p in self.models
            ]
            self.models, count = [model for part in parts for model in part], len(self.models)

    def refine_models(
        self, context: WarmupContext, tasks: TaskRunner, max_evals: float
    ) -> Progress[bool]:
        """Run trials of unconverged models within `max_evals`; return whether any trial ran."""
        trial_evals = count_trial_evals(self.point_count) + BATCH_TASK_COUNT
        max_count = int(max(min(max_evals / trial_evals, MAX_MODEL_COUNT), 0))
        if not (chosen := self.unconverged_indices[:max_count]):
            return False
        emulator, parts, weights = self.emulator, -(-BATCH_TASK_COUNT // len(chosen)), self.weights
        orders = {k: context.rng.permutation(self.models[k].logps.size) for k in chosen}
        rows = {k: np.array_split(np.resize(orders[k], self.point_count), parts) for k in chosen}
        jobs = [(emulator, k, self.models[k].design_points[r]) for k in chosen for r in rows[k]]
        trials = yield from tasks.run_jobs(validate_local_model, jobs)
        for trial in trials:
            self.record_evals(trial.positions, trial.logps)
        models = [p for k, p in enumerate(self.models) if k not in rows]
        dominant = self.dominant_model
        for i, k in enumerate(chosen):
            subset = trials[i * parts : (i + 1) * parts]
            model = apply_trials(emulator, k, rows[k], subset, context.rng)
            bound = _compute_mass_bound(model)
            gain = bound - _compute_mass_bound(self.models[k])
            has_mass = bound > dominant.log_mass - NEGLIGIBLE_NATS
            if gain > _MIN_MASS_GAIN or has_mass or k == chosen[0]:
                models += self._assess_model(model, weights[k], len(models) + len(chosen) - i)
        self.models = models
        yield from self.refit_models(context, tasks)
        return True

    def _assess_model(self, model: LocalModel, weight: float, count: int) -> list[LocalModel]:
        """Update `model.pass_streak`, and return `[model]`, or its halves if its fit is biased."""
        min_weight = _HIGH_WEIGHT / _MAX_LIMIT_FACTOR**2
        factor = np.sqrt(_HIGH_WEIGHT / np.clip(weight, min_weight, _HIGH_WEIGHT))
        is_accurate = model.rejection_rate < _MAX_REJECTION * factor
        has_coverage = (
            model.underprediction_rate < _MAX_UNDERPREDICTION * factor
            and model.outside_rate < _MAX_OUTSIDE * factor
        )
        model.pass_streak = (model.pass_streak + 1) * bool(is_accurate and has_coverage)
        is_biased = model.residual > _MAX_RESIDUAL * factor and model.age >= _MIN_SPLIT_AGE
        must_split = is_biased and not is_accurate and count < MAX_MODEL_COUNT
        return model.split_region() if must_split else [model]

    def refit_models(self, context: WarmupContext, tasks: TaskRunner) -> Progress[None]:
        """Refit `models` and their masses, and drop models with no region or negligible mass."""
        self.models = restrict_to_regions(self.models, _MIN_INSIDE_FRACTION)
        members = compute_memberships(self.models, self.positions)
        jobs = [
            (model, self.positions[subset], self.logps[subset])
            for model, subset in zip(self.models, members, strict=True)
        ]
        self.models = yield from tasks.run_jobs(_fit_model, jobs)
        self.emulator.estimate_log_masses(context.rng)
        min_log_mass = self.dominant_model.log_mass - NEGLIGIBLE_NATS
        kept = [p for p in self.models if p.log_mass > min_log_mass or p.pass_streak == 0]
        if len(kept) < len(self.models):
            self.models = kept
            yield from self.refit_models(context, tasks)


def _fit_model(
    _: WarmupContext, model: LocalModel, positions: Matrix, logps: Vector
) -> Progress[LocalModel]:
    yield None
    is_unchanged = model.pass_streak >= CONVERGED_STREAK and model.eval_count == logps.size
    return model if is_unchanged else model.fit_table(positions, logps)


def _compute_mass_bound(model: LocalModel) -> float:
    """Return the maximum log mass of `model` given its covariance, attained by a normal."""
    return float(model.logps.mean() + model.metric.entropy)
