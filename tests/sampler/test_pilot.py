"""The pilot chain adapts the models that would mix slowly, and no others."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import pstrat as ps
from pstrat.sampling.chain import Chain
from pstrat.sampling.pilot import estimate_replication

ROLES = dict(outcome="y", treatment="w", instrument="z", covariates=["a", "b"])


def simulate_trial(compute_mean, noise_sd, row_count=400):
    rng = np.random.default_rng(0)
    a, b, z = rng.lognormal(size=row_count), rng.normal(size=row_count), np.arange(row_count) % 2
    y = compute_mean(a, b) + noise_sd * rng.normal(size=row_count)
    return pd.DataFrame(dict(a=a, b=b, z=z, w=z * (rng.random(row_count) < 0.7), y=y))


def compute_checkerboard(a, b):
    return 1.0 * ((a > 1) ^ (b > 0))


def get_baseline(specification):
    return next(t for t in specification.layout.terms if t.full_name == "outcome_baseline")


def has_original_outcome_model(model):
    original, adapted = model.specification.layout, model.prepared_model.specification.layout
    indices = original.get_term_indices("outcome")
    return adapted.family == original.family and all(
        adapted.terms[t] is original.terms[t] for t in indices
    )


def test_noisy_outcome_keeps_its_model():
    model = ps.Model(simulate_trial(lambda a, b: b, 1.0), **ROLES)
    assert has_original_outcome_model(model)


def test_user_tree_count_is_kept():
    data = simulate_trial(compute_checkerboard, 0.05)
    model = ps.Model(data, **ROLES, outcome_model=ps.BART(n_trees=10))
    assert model.prepared_model.specification is model.specification


def test_predictable_outcome_gets_more_trees_in_any_row_order():
    data = simulate_trial(compute_checkerboard, 0.05)
    model, reversed_model = ps.Model(data, **ROLES), ps.Model(data[::-1], **ROLES)
    adapted, reordered = (m.prepared_model.specification for m in (model, reversed_model))
    tree_count = get_baseline(adapted).forest.n_trees
    assert tree_count > 2 * get_baseline(model.specification).forest.n_trees
    assert tree_count == get_baseline(reordered).forest.n_trees
    assert adapted.layout.family.noise_floor == reordered.layout.family.noise_floor > 0


def test_linear_outcome_is_as_precise_as_tsls_and_is_saved(tmp_path):
    data = simulate_trial(lambda a, b: a + b, 0.3)
    fit = ps.Model(data, **ROLES).fit(200, chains=2, cores=1, random_seed=0, progressbar=False)
    assert fit.late.std_error == pytest.approx(ps.tsls(data, **ROLES).std_error, rel=0.15)
    fit.save(tmp_path / "fit.nc")
    assert ps.load(tmp_path / "fit.nc").predict(data[:5]).equals(fit.predict(data[:5]))


def test_only_a_cluster_level_dose_gets_a_noise_floor():
    data, rng = simulate_trial(lambda a, b: b, 1.0), np.random.default_rng(1)
    data["village"] = np.arange(len(data)) % 40
    for noise, expected in ((rng.normal(size=40)[data["village"]], 1), (rng.normal(size=400), 0)):
        model = ps.Model(data.assign(w=2 * data["z"] + noise), **ROLES, cluster="village")
        assert model.prepared_model.specification.layout.responses["dose"].noise_floor == expected


def get_scale_limit(term):
    return float(np.exp(term.forest.scale_prior.transform_from_raw(np.array(8.0))))


def test_separated_binary_outcome_gets_a_lower_scale_limit():
    data = simulate_trial(compute_checkerboard, 0.0)
    model = ps.Model(data, **ROLES)
    adapted = model.prepared_model.specification
    assert get_scale_limit(get_baseline(model.specification)) == pytest.approx(10, rel=0.01)
    assert get_scale_limit(get_baseline(adapted)) == pytest.approx(3, rel=0.01)
    noisy_model = ps.Model(data.assign(y=np.arange(len(data)) % 3 == 0), **ROLES)
    assert has_original_outcome_model(noisy_model)


@pytest.mark.parametrize(("strata_model", "tree_count"), [(ps.BART(), 20), (ps.BART(n_trees=6), 6)])
def test_strata_get_a_tree_for_50_rows_unless_user_set_them(strata_model, tree_count):
    data = simulate_trial(lambda a, b: b, 1.0, row_count=1000)
    data["w"] = data["z"] * compute_checkerboard(data["a"], data["b"])
    model = ps.Model(data, **ROLES, strata_model=strata_model)
    assert model.prepared_model.specification.layout.terms[0].forest.n_trees == tree_count


def test_exactly_linear_outcome_has_no_variance_term_and_is_saved(tmp_path):
    data = simulate_trial(lambda a, b: a + b, 0.0)
    fit = ps.Model(data, **ROLES).fit(200, chains=2, cores=1, random_seed=0, progressbar=False)
    assert not fit.posterior.layout.get_term_indices("outcome_spread")
    fit.save(tmp_path / "fit.nc")
    assert ps.load(tmp_path / "fit.nc").predict(data[:5]).equals(fit.predict(data[:5]))


def test_noise_floor_does_not_change_compiled_routines():
    model = ps.Model(simulate_trial(compute_checkerboard, 0.05), **ROLES)
    adapted = model.prepared_model
    original = replace(adapted, specification=model.specification)
    assert adapted.specification.layout.family != original.specification.layout.family
    addresses = {each.pack_model().arrays.gradient_address for each in (adapted, original)}
    assert len(addresses) == 1


def test_copies_of_rows_get_the_precision_of_one_row():
    data = simulate_trial(lambda a, b: b, 1.0).assign(count=4)
    family = ps.Model(data, **ROLES, counts="count").prepared_model.specification.layout.family
    assert family.noise_floor * family.unit == pytest.approx(np.sqrt(4), rel=0.15)


def test_copies_of_rows_limit_the_strata_forests():
    data = simulate_trial(lambda a, b: b, 1.0).assign(count=3, village=np.arange(400) % 40)
    model = ps.Model(data, **ROLES, counts="count", cluster="village")
    adapted = model.prepared_model.specification.layout.terms[0]
    assert model.specification.layout.terms[0].level_effects and not adapted.level_effects
    assert get_scale_limit(adapted) == pytest.approx(0.4, rel=0.01)


def test_repeated_patterns_with_distinct_outcomes_are_not_copies():
    data = pd.concat([simulate_trial(lambda a, b: b, 1.0)] * 2, ignore_index=True)
    data["y"] = data["b"] + np.random.default_rng(1).normal(size=len(data))
    assert estimate_replication(ps.Model(data, **ROLES).specification) == 1


def test_chains_start_below_adapted_scale_limits():
    data = simulate_trial(lambda a, b: b, 1.0).assign(count=4)
    packed = ps.Model(data, **ROLES, counts="count").prepared_model.pack_model()
    limit = get_scale_limit(packed.layout.terms[0])
    assert limit < packed.layout.terms[0].forest.scale
    for rng in np.random.default_rng(0).spawn(8):
        assert Chain(packed, 0, rng).forests.settings["scale"][0] <= limit
