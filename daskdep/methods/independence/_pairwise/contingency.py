"""The measures on the contingency table of two binned features."""

from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import numpy as np

from daskdep.methods.independence._pairwise.measure import (
    DependenceMeasure,
    PairwiseResult,
    divide_or_zero,
)
from daskdep.methods.independence._pairwise.pair_rows import PairRows
from daskdep_workers.kernels.independence.feature_maps import BinEncoder, fit_bin_encoder
from daskdep_workers.kernels.independence.pair_counts import compute_contingency_tables

SAMPLES_PER_CELL = 10
MIN_DEFAULT_BINS = 3
MAX_DEFAULT_BINS = 16


def choose_bin_count(n_samples: int) -> int:
    return int(np.clip(np.sqrt(n_samples / SAMPLES_PER_CELL), MIN_DEFAULT_BINS, MAX_DEFAULT_BINS))


@dataclass(frozen=True)
class MutualInformation(DependenceMeasure[BinEncoder, np.ndarray]):
    """Mutual information in nats. The p-value is the larger of the G-test's and the χ² test's."""

    n_bins: int
    is_monotonic: ClassVar[bool] = False
    flops_per_row: ClassVar[float] = 10
    max_components: ClassVar[int] = 7
    whitens_components: ClassVar[bool] = True

    @property
    def sums_per_pair(self) -> int:
        return self.n_bins**2

    def fit_encoder(self, reference: np.ndarray, class_count: int) -> BinEncoder:
        if class_count:
            return fit_bin_encoder(np.arange(class_count)[:, None], class_count)
        return fit_bin_encoder(reference, self.n_bins)

    def expand_residuals(self, residuals: np.ndarray) -> np.ndarray:
        """Return the bins' indicators. The score test on them is Pearson's χ² test."""
        n_bins = min(self.n_bins, choose_bin_count(len(residuals)), self.max_components + 1)
        codes = fit_bin_encoder(residuals, n_bins)(residuals)
        return (codes[:, None] == np.arange(n_bins)[:, None]).astype(float)

    def compute_sums(
        self,
        x_encoder: BinEncoder,
        x: np.ndarray,
        y_encoder: BinEncoder,
        y: np.ndarray,
        rows: PairRows,
    ) -> np.ndarray:
        return count_complete_cells(x_encoder, x, y_encoder, y, rows)

    def compute_result(
        self, sums: np.ndarray, x_encoder: BinEncoder, y_encoder: BinEncoder
    ) -> PairwiseResult:
        from scipy.special import chdtrc, xlogy

        x_counts, y_counts = margins = compute_margins(sums, self.n_samples)
        n = np.maximum(x_counts.sum(axis=2), 1)
        joint_likelihood = xlogy(sums, sums / n[..., None, None]).sum(axis=(2, 3))
        marginal_likelihood = sum(xlogy(own, own / n[..., None]).sum(axis=2) for own in margins)
        g_statistic = 2 * np.maximum(joint_likelihood - marginal_likelihood, 0)

        degrees_of_freedom = ((x_counts > 0).sum(axis=2) - 1) * ((y_counts > 0).sum(axis=2) - 1)
        expected = (x_counts / n[..., None])[..., None] * y_counts[:, :, None]
        null_mean = _get_mean_deviance(expected).sum(axis=(2, 3)) + _get_mean_deviance(n)
        null_mean -= sum(_get_mean_deviance(own).sum(axis=2) for own in margins)
        # G is modeled as a scaled χ². Small expected counts raise the scale, and cells that are
        # almost always empty reduce the degrees of freedom.
        null_mean = np.maximum(null_mean, degrees_of_freedom / 4)
        scale = np.maximum(divide_or_zero(null_mean, degrees_of_freedom), 1)
        p_value = chdtrc(null_mean / scale, g_statistic / scale)
        # G overstates an empty cell, and Pearson's χ² a coincidence of rare values.
        chi2 = divide_or_zero((sums - expected) ** 2, expected).sum(axis=(2, 3))
        p_value = np.maximum(p_value, chdtrc(degrees_of_freedom, chi2))
        result = PairwiseResult(g_statistic / (2 * n), np.where(degrees_of_freedom > 0, p_value, 1))
        return result.mask_pairs(n < 2)


@dataclass(frozen=True)
class BayesFactor(MutualInformation):
    """log p(table | one multinomial) / p(table | independent margins), with Dirichlet priors."""

    prior: float

    def compute_result(
        self, sums: np.ndarray, x_encoder: BinEncoder, y_encoder: BinEncoder
    ) -> PairwiseResult:
        margins = compute_margins(sums, self.n_samples)
        x_bins, y_bins = ((counts > 0).sum(axis=2).clip(1) for counts in margins)
        joint = self._compute_log_evidence(sums.reshape(*sums.shape[:2], -1), x_bins * y_bins)
        independent = sum(map(self._compute_log_evidence, margins, (x_bins, y_bins)))
        p_value = super().compute_result(sums, x_encoder, y_encoder).p_value
        return PairwiseResult(joint - independent, p_value).mask_pairs(np.isnan(p_value))

    def _compute_log_evidence(self, counts: np.ndarray, cell_count: np.ndarray) -> np.ndarray:
        from scipy.special import gammaln

        cell_terms = (gammaln(counts + self.prior) - gammaln(self.prior)).sum(axis=-1)
        concentration = cell_count * self.prior
        return cell_terms + gammaln(concentration) - gammaln(concentration + counts.sum(axis=-1))


def count_complete_cells(
    x_encoder: BinEncoder, x: np.ndarray, y_encoder: BinEncoder, y: np.ndarray, rows: PairRows
) -> np.ndarray:
    """Return each pair's contingency table. Missing values get an extra code, which is dropped."""
    x_bins, y_bins = x_encoder.bin_count, y_encoder.bin_count
    code_counts = x_bins + (rows.x is not None), y_bins + (rows.y is not None)
    tables = compute_contingency_tables(*rows.fill_missing(x, y, x_bins, y_bins), *code_counts)
    return tables[:, :, :x_bins, :y_bins]


def compute_margins(tables: np.ndarray, n_samples: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the histograms of x and of y, with the leading axes of the sums of `PairRows`."""
    x_counts, y_counts = tables[:, :1].sum(axis=3), tables[:1].sum(axis=2)
    if all((counts.sum(axis=2) == n_samples).all() for counts in (x_counts, y_counts)):
        return x_counts, y_counts
    return tables.sum(axis=3), tables.sum(axis=2)


def _get_mean_deviance(expected_count: float | np.ndarray) -> np.ndarray:
    """Return a Poisson cell's mean contribution to G, which is near 1 for a large count."""
    return np.asarray(np.interp(expected_count, *_tabulate_mean_deviance()))


@cache
def _tabulate_mean_deviance() -> tuple[np.ndarray, np.ndarray]:
    from scipy.special import gammaln, xlogy

    means, counts = np.geomspace(1e-4, 100, 120), np.arange(200)[:, None]
    probabilities = np.exp(xlogy(counts, means) - means - gammaln(counts + 1))
    deviances = 2 * (probabilities * xlogy(counts, counts / means)).sum(axis=0)
    return np.r_[0, means, 1000], np.r_[0, deviances, 1]
