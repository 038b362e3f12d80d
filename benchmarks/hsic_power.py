"""The power and speed of `hsic` against KCI, distance correlation and Chatterjee's xi."""

from functools import partial

import numpy as np
from scipy import stats

import daskdep
from benchmarks.harness import Row, make_speedup_row, measure_best_times
from tests.designs import make_study
from tests.hsic_alternatives import ALTERNATIVES

LEVEL = 0.05


def compute_hsic_p_value(x, y):
    return float(daskdep.hsic(x, y)["p_value"])


def compute_kci_p_value(x, y):
    from causallearn.utils.KCI.KCI import KCI_UInd

    return KCI_UInd().compute_pvalue(x, y)[0]


def compute_dcor_p_value(x, y):
    """Use hyppo's χ² approximation, its default for more than 20 samples."""
    from hyppo.independence import Dcorr

    return Dcorr().test(x, y, auto=True).pvalue


def compute_xi_p_value(x, y):
    """Chatterjee's xi is univariate, so apply Bonferroni's correction over the pairs of columns."""
    p_values = stats.chatterjeexi(x.T[:, None], y.T[None], axis=-1, y_continuous=True).pvalue
    return min(p_values.min() * p_values.size, 1)


TESTS = {
    "hsic": compute_hsic_p_value,
    "KCI": compute_kci_p_value,
    "dcor": compute_dcor_p_value,
    "xi": compute_xi_p_value,
}


def format_powers(label, powers):
    peers = zip(list(TESTS)[1:], powers[1:], strict=True)
    return Row(label, f"{powers[0]:.0%}", "; ".join(f"{name}: {p:.0%}" for name, p in peers))


def case_power(directory, trial_count=100, *names):
    table = []
    for name in names or ALTERNATIVES:
        samples = (ALTERNATIVES[name](np.random.default_rng(i)) for i in range(int(trial_count)))
        p_values = np.array([[test(x, y) for test in TESTS.values()] for x, y in samples])
        table.append(np.mean(p_values <= LEVEL, axis=0))
        yield format_powers(name, table[-1])
    yield format_powers("mean", np.mean(table, axis=0))


def case_speed(directory):
    x, noise = np.random.default_rng(0).standard_normal((2, 5000, 5))
    # A weak dependence takes the most random draws.
    targets = {"independent": noise, "weak": noise.copy(), "strong": noise + x}
    targets["weak"][:, 0] += 0.15 * np.cos(6 * x[:, 0])
    calls = [partial(daskdep.hsic, x, y) for y in targets.values()]
    (*times, kci_seconds), _ = measure_best_times(
        *calls, partial(compute_kci_p_value, x, noise), repeats=3
    )
    for name, seconds in zip(targets, times, strict=True):
        yield make_speedup_row(f"5,000 × (5 + 5), {name}", seconds, "KCI", kci_seconds)


def case_conditional_speed(directory):
    from causallearn.utils.KCI.KCI import KCI_CInd

    rng = np.random.default_rng(0)
    # With 5 + 4 features, KCI's null distribution would need 48 GiB.
    studies = {r: make_study("nonlinear_confounder", rng, r, 2000, (1, 1)) for r in (0.0, 0.4)}
    calls = [partial(daskdep.hsic, x, y, **keywords) for x, y, keywords in studies.values()]
    times, _ = measure_best_times(*calls, repeats=3)
    x, y, keywords = studies[0]
    run_kci = partial(KCI_CInd().compute_pvalue, x, y, keywords["covariates"])
    (kci_seconds,), _ = measure_best_times(run_kci, repeats=1)
    for correlation, seconds in zip(studies, times, strict=True):
        label = f"2,000 × (1 + 1) given 2, r = {correlation}"
        yield make_speedup_row(label, seconds, "KCI", kci_seconds)
