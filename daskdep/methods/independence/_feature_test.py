"""The HSIC test on kernel features of rows in memory, for any design.

The features are computed first, and `ResamplingScheme` then conditions each of them on the
calendar, the groups and a nonlinear expansion of the covariates, as RCoT does.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from daskdep.methods.independence._aggregation import AggregatedResult, run_aggregated_test
from daskdep.methods.independence._column_adjustment import adjust_columns
from daskdep.methods.independence._kernel_families import (
    KernelFamily,
    compute_kernel_features,
    compute_product_features,
    compute_rank_fractions,
    make_linear_family,
    make_rank_family,
    make_single_family,
    make_spectral_family,
    merge_families,
)
from daskdep.methods.independence._kernel_matrices import Kernels
from daskdep.stats.covariate_basis import expand_covariates, make_index_terms
from daskdep.stats.exchangeable import ExchangeableSample, orthonormalize
from daskdep.stats.folds import COVARIATES, GROUPS
from daskdep.stats.kernel_approximation import get_kernel_points
from daskdep.stats.resampling import ResamplingScheme, combine_p_values
from daskdep.stats.temporal_basis import make_temporal_basis
from daskdep.views import RowBlock
from daskdep_workers.kernels.seeding import make_generator

BASE_RANK = 32
"""A view gets this many kernel features, and one more for each of its columns."""
MAX_RANK = 160
MAX_RANKED_COLUMNS = 256
SCALE_BASIS_DIVISOR = 8
"""The basis of a variance is sized for the sample count divided by this. A larger one overfits the
same rows in both views."""
MAX_COLUMN_PAIRS = 10_000
"""Single columns are tested in the views that are narrow enough for this many pairs."""

type _FamilyPair = tuple[KernelFamily, KernelFamily]


class FeatureTestResult(NamedTuple):
    p_value: float
    chosen: dict[str, str | int]


@dataclass(frozen=True)
class FeatureTest:
    scheme: ResamplingScheme
    rows: RowBlock
    kernels: Kernels
    n_permutations: int | None
    is_aggregated: bool
    base_rank: int = BASE_RANK

    def run(self) -> FeatureTestResult:
        """Combine the tests of all levels. The p-value is NaN if no level can be tested."""
        results: list[AggregatedResult] = []
        pair_count = 0
        for sample, families in self._iter_samples():
            seed = int(make_generator(self.scheme.seed, "level", len(results)).integers(2**32))
            results.append(run_aggregated_test(sample, families, self.n_permutations, seed))
            pair_count = len(families[0].priors) * len(families[1].priors)
        if not results:
            return FeatureTestResult(np.nan, {})
        _, null, n_permutations = min(results)
        return FeatureTestResult(
            float(combine_p_values(result.p_value for result in results)),
            {"null": null, "n_permutations": n_permutations, "n_kernel_pairs": pair_count},
        )

    def _iter_samples(self) -> Iterator[tuple[ExchangeableSample, _FamilyPair]]:
        groups = self.rows.values.get(GROUPS)
        if groups is None or not self.scheme.has_covariates:
            yield from self._prepare_samples(len(self.rows))
            return
        # The group means support fewer terms of the expansion than the rows do.
        counts = {"within_groups": len(self.rows), "between_groups": len(np.unique(groups))}
        for level, count in counts.items():
            yield from (pair for pair in self._prepare_samples(count) if pair[0].level == level)

    def _prepare_samples(self, count: int) -> Iterator[tuple[ExchangeableSample, _FamilyPair]]:
        """Yield a sample for each pair of families and level, with an expansion for `count`."""
        scheme, rows, regressors = self.scheme, self.rows, None
        points = {view: get_kernel_points(rows, view, k) for view, k in self.kernels.items()}
        if scheme.has_covariates:
            regressors = self._make_regressors(points.values(), count)
        if self.is_aggregated and (scheme.has_covariates or scheme.is_time_series):
            bases = self._make_nuisance_basis(regressors), self._make_scale_basis(count)
            points |= {view: adjust_columns(points[view], *bases) for view in self._numeric_views}
        for families in self._iter_family_pairs(points):
            views = [family.features for family in families]
            if scheme.has_independent_rows and regressors is None:
                strata, nuisance = np.zeros(len(rows), np.int64), np.empty((len(rows), 0))
                yield ExchangeableSample("samples", views, strata, False, nuisance), families
                continue
            views, groups = [view.astype(float) for view in views], rows.values.get(GROUPS)
            # A group's weight is the same for all features of a kernel.
            per_feature = scheme.is_time_series or groups is None
            for sample in scheme.prepare_test(
                views, rows.indices, regressors, groups, per_feature=per_feature
            ):
                yield sample, families

    def _make_regressors(self, views: Iterable[np.ndarray], count: int) -> np.ndarray:
        covariates, rng = self.rows[COVARIATES], make_generator(self.scheme.seed, "covariate_basis")
        terms = [expand_covariates(covariates, rng, sample_count=count)]
        for view in views:
            ranks = compute_rank_fractions(view[:, :MAX_RANKED_COLUMNS])
            terms.append(make_index_terms(covariates, ranks, count))
        return np.hstack(terms)

    @property
    def _numeric_views(self) -> list[str]:
        return [view for view, kernel in self.kernels.items() if kernel.name != "delta"]

    def _make_nuisance_basis(self, regressors: np.ndarray | None) -> np.ndarray:
        terms = [] if regressors is None else [regressors]
        if self.scheme.is_time_series:
            temporal = make_temporal_basis(self.scheme.labels, self.rows.indices)
            terms += [temporal.trend, temporal.calendar]
        stacked = np.hstack(terms)
        return orthonormalize(stacked - stacked.mean(axis=0))

    def _make_scale_basis(self, count: int) -> np.ndarray | None:
        """A series is not studentized here, because prewhitening is linear."""
        if self.scheme.is_time_series:
            return None
        rng, count = make_generator(self.scheme.seed, "scale_basis"), count // SCALE_BASIS_DIVISOR
        terms = expand_covariates(self.rows[COVARIATES], rng, sample_count=count)
        return self._make_nuisance_basis(terms)

    def _iter_family_pairs(self, points: dict[str, np.ndarray]) -> Iterator[_FamilyPair]:
        """Views are jointly independent if each is independent of all the preceding ones."""
        features, names = {}, list(self.kernels)
        for index, (view, kernel) in enumerate(self.kernels.items()):
            rank = MAX_RANK if kernel.name == "delta" else self.base_rank + points[view].shape[1]
            rng = make_generator(self.scheme.seed, "test_landmarks", index)
            features[view] = compute_kernel_features(kernel, points[view], min(rank, MAX_RANK), rng)
        for index in range(1, len(names)):
            rng = make_generator(self.scheme.seed, "product_landmarks", index)
            sides = names[:index], names[index : index + 1]
            columns = [[points[v] for v in side if v in self._numeric_views] for side in sides]
            counts = [sum(values.shape[1] for values in side) for side in columns]
            counts = [count if count <= MAX_RANKED_COLUMNS else 0 for count in counts]
            if counts[0] * counts[1] > MAX_COLUMN_PAIRS:
                counts = [count if count**2 <= MAX_COLUMN_PAIRS else 0 for count in counts]
            first, second = (
                self._make_family(
                    compute_product_features([features[v] for v in side], rng), values, count
                )
                for side, values, count in zip(sides, columns, counts, strict=True)
            )
            yield first, second

    def _make_family(
        self, features: np.ndarray, columns: list[np.ndarray], ranked_count: int
    ) -> KernelFamily:
        if not (self.is_aggregated and columns):
            return make_single_family(features)
        families = [make_spectral_family(features)]
        if ranked_count:
            families.append(make_rank_family(np.hstack(columns)))
        if ranked_count and self.scheme.is_time_series:
            # Only a linear feature of a persistent series is prewhitened to its innovations.
            families.append(make_linear_family(np.hstack(columns)))
        return merge_families(families)
