"""Every registered kernel satisfies detailed balance against exact enumeration."""

import importlib.util
import pickle
import sys

import numpy as np
import pytest

import pymc_vb as vb
from pymc_vb.adaptation import context as adaptation_context
from pymc_vb.adaptation.context import build_all_kernels
from pymc_vb.kernels import KERNELS
from pymc_vb.kernels.hidden_chain import HiddenChainKernel
from tests.kernels import enumerable
from tests.kernels.enumerable import MAX_Z_SCORE, apply_once, compute_balance_z_score, prepare_case
from tests.steps.tempering import compute_max_error, get_three_mode_target, run_sampler
from tests.test_manual import DOCS, extract_examples


@pytest.mark.parametrize("kind", KERNELS)
@pytest.mark.parametrize(("seed", "beta"), [(0, 0.6), pytest.param(1, 1.0, marks=pytest.mark.full)])
def test_kernel_satisfies_detailed_balance(kind, seed, beta):
    enumerable.check_kernel_contract(kind, seed, beta)


@pytest.mark.parametrize("add_variables", enumerable.MODELS)
def test_pickled_kernels_give_the_same_draws(add_variables):
    results = []
    for convert in (tuple, lambda kernels: pickle.loads(pickle.dumps(kernels))):
        context, mixture, starts = prepare_case(add_variables, 0, 0.6)
        kernels = convert(build_all_kernels(context.structure, starts[:400]))
        results.append(apply_once(context, mixture, kernels, starts[:200], 0.6))
    np.testing.assert_array_equal(*results)


def test_hidden_chain_with_wrong_terms_stays_exact():
    context, mixture, starts = prepare_case(enumerable.add_hidden_chain, 0, 1.0)
    (plan,) = context.structure.chain_plans
    is_kept = plan.links.term_indices > 4  # omits the states' prior
    term_starts = np.r_[0, is_kept.cumsum()][plan.links.term_starts]
    links = plan.links._replace(
        term_starts=term_starts, term_indices=plan.links.term_indices[is_kept]
    )
    kernel = HiddenChainKernel(plan._replace(links=links), context.structure)
    ends = apply_once(context, mixture, [kernel], starts, 1.0)
    assert (ends != starts).any(1).mean() > 0.05
    assert compute_balance_z_score(starts, ends) < MAX_Z_SCORE


def import_manual_kernel(directory, old="", new=""):
    """Return the kernel type of the contributor guide's example, with `old` replaced by `new`."""
    (source,) = extract_examples(DOCS / "contributing.md")
    assert old in source
    (path := directory / "scaling.py").write_text(source.replace(old, new))
    specification = importlib.util.spec_from_file_location(f"scaling_{directory.name}", path)
    sys.modules[specification.name] = module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module.ScalingKernel


def test_manual_kernel_passes_the_contract(tmp_path):
    enumerable.check_kernel_contract(import_manual_kernel(tmp_path), 0, 0.6)


def test_manual_kernel_without_its_hastings_term_fails_the_contract(tmp_path):
    with pytest.raises(AssertionError, match="add_hidden_chain"):
        enumerable.check_kernel_contract(import_manual_kernel(tmp_path, " + log_factor"), 0, 0.6)


@pytest.mark.full
def test_listed_kernel_runs_in_tahmc(tmp_path, monkeypatch):
    kind = import_manual_kernel(tmp_path)
    monkeypatch.setattr(adaptation_context, "KERNELS", [*KERNELS, kind])
    target = get_three_mode_target()
    idata = run_sampler(target.model, step=(step := vb.TAHMC(model=target.model)))
    assert [type(kernel) for kernel in step.chain.state.config.kernels] == [kind]
    assert compute_max_error(target, idata) < MAX_Z_SCORE
