"""Steps that are built before their model, or that exclude another step's variables."""

import numpy as np
import pymc as pm
import pytest
from pymc.model.transform.optimization import freeze_dims_and_data
from pymc.step_methods.compound import BlockedStep, Competence

import pymc_vb as vb
from benchmarks.targets.target import Target
from tests.steps.tempering import MAX_Z_SCORE, compute_max_error, run_sampler


def build_conjugate_target(y):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x"), observed=pm.Data("data", y))
    return Target(model, {"x": (y / 2, 0.5**0.5)})


@pytest.mark.full
@pytest.mark.parametrize(
    "build",
    [
        vb.TAHMC,
        lambda: vb.TAHMC("x"),
        vb.UMIDMetropolis,
        lambda: vb.SubMetropolis(proposal=lambda x: pm.Normal.dist(x, 2)),
        lambda: vb.Lazy(vb.RandomScan([vb.Langevin(), vb.UMIDMetropolis()])),
    ],
    ids=["TAHMC", "by name", "UMID", "SubMetropolis", "wrappers"],
)
def test_unbound_step_binds_to_each_sampled_model(build):
    step = build()
    for target, cores in ((build_conjugate_target(4.0), 1), (build_conjugate_target(-6.0), 2)):
        assert (
            compute_max_error(target, run_sampler(target.model, step=step, cores=cores))
            < MAX_Z_SCORE
        )


@pytest.mark.full
def test_step_binds_to_frozen_model_copy():
    target = build_conjugate_target(4.0)
    with target.model:
        step = vb.TAHMC()
    assert (
        compute_max_error(target, run_sampler(freeze_dims_and_data(target.model), step=step))
        < MAX_Z_SCORE
    )


def test_step_with_explicit_model_rejects_other_models():
    with pytest.raises(ValueError, match="not a value variable"):
        run_sampler(
            build_conjugate_target(1.0).model,
            step=vb.TAHMC(model=build_conjugate_target(2.0).model),
        )
    with pytest.raises(ValueError, match=r"no variables \['z'\]"):
        run_sampler(build_conjugate_target(1.0).model, step=vb.TAHMC(["z"]))


class ExternalStep(BlockedStep):
    """Another package's step, which implements the prior N(3, 0.1²) itself."""

    name = "own"

    def __init__(self, vars, **_):
        self.vars = vars

    def step(self, point):
        return point | {"trees": np.array(self.rng.normal(3, 0.1))}, [{}]

    @staticmethod
    def competence(var, has_grad):
        return Competence.IDEAL if var.name == "trees" else Competence.INCOMPATIBLE


@pytest.mark.full
@pytest.mark.parametrize("step_class", [vb.TAHMC, vb.Langevin, vb.UMIDMetropolis])
def test_placeholder_density_is_assigned_to_external_step(step_class, request):
    pm.step_methods.STEP_METHODS.append(ExternalStep)
    request.addfinalizer(pm.step_methods.STEP_METHODS.pop)
    with pm.Model() as model:
        trees, x = pm.CustomDist("trees", logp=lambda value: 0 * value, initval=0.0), pm.Normal("x")
        assert [value.name for value in step_class().vars] == ["x"]
        with pytest.raises(ValueError, match="only its own step"):
            step_class([trees, x])
    idata = run_sampler(model, step=step_class(model=model))
    assert (
        compute_max_error(Target(model, {"trees": (3.0, 0.1), "x": (0.0, 1.0)}), idata)
        < MAX_Z_SCORE
    )
