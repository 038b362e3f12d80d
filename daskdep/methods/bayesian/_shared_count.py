"""Tests how many components the views share, given the design of the study."""

from functools import partial

import numpy as np

from daskdep.contract import Output
from daskdep.methods.bayesian._statistics import VIEW_NAMES, JointStatistics, project_views
from daskdep.stats.exchangeable import ExchangeableSample
from daskdep.stats.folds import COVARIATES, GROUPS
from daskdep.stats.permutation_threshold import (
    MAX_PERMUTED_AXES,
    JointCovariance,
    SharedComponentTest,
    count_from_covariance,
    count_shared_components,
)
from daskdep.stats.subsample_design import SubsampleDesign
from daskdep.stats.wilks import has_light_tails
from daskdep.views import RowBlock
from daskdep.views.rows import concatenate_blocks
from daskdep_workers.kernels.gaussian_mixture import extract_cluster_moments
from daskdep_workers.kernels.seeding import draw_row_uniforms

P_VALUE_OUTPUT = Output(
    ("component",), "For component k: p-value of fewer than k shared components"
)


def run_shared_component_test(statistics: JointStatistics, max_count: int) -> SharedComponentTest:
    """Test the paired samples. `statistics` must have whitened coordinates and a subsample."""
    rows = _load_paired_rows(statistics)
    test = _run_linear_test(statistics, rows, max_count)
    if not test.has_heavy_tails:
        return test
    design = SubsampleDesign.from_rows(statistics.scheme, rows)
    return design.add_rank_test(test, [rows[name] for name in VIEW_NAMES])


def _run_linear_test(
    statistics: JointStatistics, rows: RowBlock, max_count: int
) -> SharedComponentTest:
    seed = statistics.scheme.seed
    if statistics.is_test_conditional:
        bases = [axes.basis * np.sqrt(axes.variances) for axes in statistics.axes]
        return count_shared_components(_prepare_test(statistics, rows, bases), max_count, seed)
    _, _, scatter = extract_cluster_moments(statistics.paired_products)
    n_paired = statistics.n_paired
    covariance = JointCovariance(scatter / n_paired, statistics.ranks, n_paired - 1)
    bases = [basis[:, :MAX_PERMUTED_AXES] for basis in statistics.bases]
    samples = _prepare_test(statistics, rows, bases)
    return count_from_covariance(covariance, samples, max_count, seed)


def bound_shared_functions(statistics: JointStatistics, max_count: int) -> tuple[int, list[str]]:
    """Return the number of linear or nonlinear functions that the views share, and notes.

    Independent rows with light tails and no covariates are not tested; their bound is `max_count`.
    """
    rows = _load_paired_rows(statistics)
    whitened = project_views(statistics.bases, rows)
    if not statistics.is_test_conditional and has_light_tails(whitened):
        return max_count, []
    views = [
        view * np.sqrt(axes.variances) for view, axes in zip(whitened, statistics.axes, strict=True)
    ]
    design = SubsampleDesign.from_rows(statistics.scheme, rows)
    test = design.count_shared_functions(views, max_count)
    return test.shared_count, [*statistics.scheme.notes, *test.notes]


def _prepare_test(
    statistics: JointStatistics, rows: RowBlock, bases: list[np.ndarray]
) -> list[ExchangeableSample]:
    views = project_views(bases, rows)
    covariates, groups = rows.values.get(COVARIATES), rows.values.get(GROUPS)
    return statistics.scheme.prepare_test(
        views, rows.indices, covariates, groups, per_feature=False
    )


def _load_paired_rows(statistics: JointStatistics) -> RowBlock:
    """Return the subsample, or take a pass if samples with one view have displaced paired ones."""
    data = statistics.data_with_design_inputs
    rows = data.subsample or data.load_rows()
    if statistics.n_paired == data.n_samples:
        return rows
    select = partial(_select_paired_rows, len(rows) / statistics.n_paired, data.options.seed)
    if len(rows) == data.n_samples:
        return select(rows)
    return concatenate_blocks(data.blocks.map(select).compute(name="paired", checkpoint=True))


def _select_paired_rows(probability: float, seed: int, rows: RowBlock) -> RowBlock:
    is_paired = ~np.isnan(rows["x"][:, 0] + rows["y"][:, 0])
    return rows.take(is_paired & (draw_row_uniforms(rows.indices, seed, "paired") < probability))
