"""End-to-end tests of simulators: accuracy, evaluation counts, `max_evals` and checkpoints."""

import json
from functools import cache

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pymc_vb as vb
from benchmarks.targets import simulators
from benchmarks.targets.simulators import Simulator
from benchmarks.targets.target import Target
from tests.steps.running import compute_max_z_score, sample
from tests.steps.tempering import MAX_Z_SCORE, compute_max_error

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore:The model has no gradient")]


def build_two_mode_target(shift=0.0):
    """Return a simulator and target with normals of unequal width at ∓3, weighted 0.3 and 0.7."""
    centres, sds, weights = np.array([[-3.0], [3]]), np.array([0.5, 0.2]), np.array([0.3, 0.7])

    def compute_log_likelihood(x):
        squares = ((x - centres - shift) ** 2).sum(1) / sds**2
        return np.logaddexp(*(np.log(weights / (2 * np.pi * sds**2)) - squares / 2))

    simulator = Simulator(compute_log_likelihood, np.full(2, -8.0), np.full(2, 8.0))
    moments = {"x": (1.2, np.sqrt(weights @ sds**2 + 9 - 1.2**2))}
    assign_mode = lambda draws: 1 * (draws["x"][..., 0] > 0)  # noqa: E731
    return simulator, Target(
        simulator.build_model(), moments, assign_mode, weights, -2 * np.log(16)
    )


@cache
def get_default_run():
    simulator, target = build_two_mode_target()
    idata = sample(
        vb.TAHMC(model=target.model), target.model, 500, chains=4, discard_tuned_samples=False
    )
    return simulator, target, idata, simulator.calls


def count_evals(idata):
    return (
        idata.warmup_sample_stats["n_evals"].sum("draw") + idata.sample_stats["n_evals"].sum("draw")
    ).values


def test_simulator_posterior_is_accurate_and_eval_counts_are_reported():
    _, target, idata, calls = get_default_run()
    assert compute_max_error(target, idata) < MAX_Z_SCORE and vb.diagnose(idata).trusted
    assert calls < 15_000 and count_evals(idata).sum() == pytest.approx(calls, abs=20)
    assert idata.warmup_sample_stats["n_evals"].max() <= 200
    assert idata.sample_stats["total_evals"][0, -1] == count_evals(idata)[0]  # it ran the search
    assert vb.modes(idata)["n_scouts"] >= 192 and (idata.sample_stats["floor"] < 0.025).all()


def test_evidence_uses_few_evals():
    simulator, target, idata, _ = get_default_run()
    before, evidence = simulator.calls, vb.log_evidence(idata, model=target.model)
    assert abs(evidence["log_evidence"] - target.log_evidence) < MAX_Z_SCORE * evidence["se"] < 0.2
    assert simulator.calls - before < 1000


def test_draws_are_independent_of_worker_count():
    _, target, idata, _ = get_default_run()
    parallel = sample(vb.TAHMC(model=target.model), target.model, 500, chains=4, cores=2)
    xr.testing.assert_equal(parallel.posterior["x"], idata.posterior["x"])


def test_extend_uses_few_evals():
    simulator, target, idata, _ = get_default_run()
    before = simulator.calls
    extended = vb.extend(idata, 200, model=target.model, cores=1, random_seed=1, quiet=True)
    assert compute_max_error(target, extended) < MAX_Z_SCORE and simulator.calls - before < 6000


@pytest.mark.parametrize("build", simulators.TARGETS)
def test_posterior_and_evidence_match_exact_values(build):
    simulator, target = build()
    idata = sample(vb.TAHMC(model=target.model), target.model, chains=4)
    assert compute_max_error(target, idata) < MAX_Z_SCORE
    evidence = vb.log_evidence(idata, model=target.model)
    assert abs(evidence["log_evidence"] - target.log_evidence) < 0.1
    assert simulator.calls < 100_000
    assert vb.diagnose(idata).trusted


def test_local_searches_leave_plateau():
    model = simulators.build_mrna()[
        1
    ].model  # over most of the prior, the model explains the data as noise
    idata = sample(vb.TAHMC(model=model), model, 100, chains=2)
    assert vb.modes(idata)["scout_share"].sum() > 0.025


def test_umid_fits_emulator():
    simulator, target = simulators.build_bananas(1)
    idata = sample(vb.UMIDMetropolis(model=target.model), target.model, chains=2)
    assert compute_max_z_score(idata, target.moments) < MAX_Z_SCORE and simulator.calls < 10_000


def test_low_max_evals_is_enforced_and_reported_with_valid_remedy():
    simulator, target = build_two_mode_target()
    options = {"chains": 4, "discard_tuned_samples": False}
    idata = sample(vb.TAHMC(max_evals=900, model=target.model), target.model, 500, **options)
    assert simulator.calls <= 4 * 900 and count_evals(idata).max() <= 900
    first = (report := vb.diagnose(idata)).findings[0]
    assert (
        not report.trusted and first.topic == "Calls" and idata.sample_stats["floor"].min() > 0.025
    )

    required, simulator.calls = int(idata.sample_stats["evals_wanted"].max()), 0
    assert first.remedy.endswith(f"step=vb.TAHMC(max_evals={required}))")
    idata = sample(vb.TAHMC(max_evals=required, model=target.model), target.model, 500, **options)
    assert simulator.calls <= 4 * required and vb.diagnose(idata).trusted
    assert compute_max_error(target, idata) < MAX_Z_SCORE


def test_infeasible_max_evals_raises_before_any_eval():
    simulator, target = build_two_mode_target()
    with pytest.raises(ValueError, match="max_evals=10 is too small"):
        vb.TAHMC(max_evals=10, model=target.model)
    with pytest.raises(ValueError, match=r"2 chains of 1000 draws .* at least \d+"):
        sample(vb.TAHMC(max_evals=1000, model=target.model), target.model, chains=2, cores=2)
    assert simulator.calls == 0
    with pm.Model(), pytest.raises(ValueError, match="it has discrete variables"):
        pm.Poisson("k", 3)
        vb.TAHMC(max_evals=10_000)


@pytest.mark.parametrize(("fraction", "seed"), [(0.3, 1), (0.95, None)])
def test_interrupted_run_resumes_with_identical_draws(tmp_path, fraction, seed):
    _, _, expected, calls = get_default_run()
    simulator, target = build_two_mode_target()
    original = simulator.function

    def evaluate_or_exit(x):
        if simulator.calls > fraction * calls:
            raise SystemExit
        return original(x)

    simulator.function = evaluate_or_exit
    with pytest.raises(SystemExit):
        sample(vb.TAHMC(checkpoint=tmp_path, model=target.model), target.model, 500, chains=4)
    with next(tmp_path.glob("*.calls")).open("ab") as file:
        file.write(b"cut")  # simulates a kill in the middle of a record
    simulator.function = original
    step = vb.TAHMC(checkpoint=str(tmp_path), model=target.model)
    resumed = sample(step, target.model, 500, chains=4, random_seed=seed)
    xr.testing.assert_equal(resumed.posterior["x"], expected.posterior["x"])
    assert simulator.calls < 1.01 * calls


def test_mismatched_checkpoint_raises_and_is_not_modified(tmp_path):
    model = build_two_mode_target()[1].model
    sample(vb.TAHMC(checkpoint=tmp_path, scouts=0, model=model), model, 10)
    read_files = lambda: {path: path.read_bytes() for path in tmp_path.iterdir()}  # noqa: E731
    before = read_files()
    with pytest.raises(ValueError, match="other data"):
        vb.TAHMC(checkpoint=tmp_path, model=build_two_mode_target(shift=0.01)[1].model)
    with pytest.raises(ValueError, match=r"another model: .*x_interval__"):
        vb.TAHMC(checkpoint=tmp_path, model=simulators.build_bananas(1)[1].model)
    assert read_files() == before

    label = tmp_path / "label.json"
    label.write_text(json.dumps(json.loads(label.read_text()) | {"version of pymc_vb": "0.0.1"}))
    with pytest.raises(ValueError, match=r"another version of pymc_vb: 0\.0\.1"):
        vb.TAHMC(checkpoint=tmp_path, model=model)
    label.unlink()
    with pytest.raises(ValueError, match="is not a checkpoint"):
        vb.TAHMC(checkpoint=tmp_path, model=model)


def test_compiled_model_supports_checkpoint(tmp_path):
    with pm.Model() as model:
        pm.Gamma("x", 3, 1)
    runs = [
        sample(
            vb.TAHMC(checkpoint=directory, scouts=16, model=model), model, 50, chains=2, cores=cores
        )
        for directory, cores in [(None, 1), (tmp_path, 2), (tmp_path, 1)]
    ]
    for other in runs[1:]:
        xr.testing.assert_equal(other.posterior["x"], runs[0].posterior["x"])
    assert len(list(tmp_path.glob("*.calls"))) == 2  # the last run made no call of its own
