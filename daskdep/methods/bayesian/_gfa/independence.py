"""Keeps views that are independent of each other from sharing a factor.

The Bayes factors assume independent samples and independent noise. Without either, the bound gains
by merging unrelated components of two views that are correlated by chance, so a test decides.
"""

from functools import partial
from itertools import combinations

import numpy as np
from scipy.special import chdtrc

from daskdep.methods.bayesian._gfa.batches import BatchBuilder, restore_discrete_views
from daskdep.methods.bayesian._gfa.inference import FitState, compute_factor_signals
from daskdep.methods.bayesian._gfa.subspaces import PrincipalComponents, Projection, project_views
from daskdep.methods.bayesian._gfa.warmup import has_correlated_noise
from daskdep.stats.permutation_threshold import choose_subsample_size, count_shared_components
from daskdep.stats.resampling import ResamplingScheme
from daskdep.stats.subsample_design import SubsampleDesign
from daskdep.views import BlockDataset, RowBlock
from daskdep.views.rows import concatenate_blocks
from daskdep_workers.kernels.seeding import draw_subsample

PAIR_SIGNIFICANCE_LEVEL = 0.01
"""For each view, over its tests against all others."""
TESTED_RANKS = (2, 6, 18)


def separate_independent_views(
    state: FitState, components: PrincipalComponents, data: BlockDataset, builder: BatchBuilder
) -> tuple[FitState, list[str]]:
    """Restrict each factor to the views that are connected to its strongest view by dependence."""
    scheme, names = ResamplingScheme.from_dataset(data), list(builder.likelihoods)
    is_dependent = np.ones((len(names), len(names)), bool)
    if scheme.has_covariates or not scheme.has_independent_rows:
        is_significant = _test_views_by_design(
            scheme, _load_scores(components, data, builder), names
        )
        is_dependent = np.outer(is_significant, is_significant) | np.eye(len(names), dtype=bool)
    if has_correlated_noise(state):
        term_count = len(state.statistics.gram) - state.factor_count
        p_values = _test_view_pairs(components, 1 - term_count / data.n_samples)
        is_dependent &= p_values <= PAIR_SIGNIFICANCE_LEVEL / (len(names) - 1)
    is_connected = np.linalg.matrix_power(is_dependent, len(names))
    if is_connected.all():
        return state, []
    strongest_views = compute_factor_signals(state).argmax(axis=0)
    views = [
        view._replace(prior=view.prior._replace(is_allowed=row[strongest_views]))
        for view, row in zip(state.views, is_connected, strict=True)
    ]
    subsets = dict.fromkeys(", ".join(np.compress(row, names)) for row in is_connected)
    condition = " beyond autocorrelation, seasons and trends" if scheme.is_time_series else ""
    note = (
        "These sets of views share no factor, because their principal components are not "
        f"significantly correlated{condition}: {'; '.join(subsets)}."
    )
    return state._replace(views=views), [*scheme.notes, note]


def _load_scores(
    components: PrincipalComponents, data: BlockDataset, builder: BatchBuilder
) -> RowBlock:
    """Return a subsample with each view replaced by its leading scores, NaN if it is missing."""
    rank, projections = max(TESTED_RANKS), []
    for index, projection in enumerate(components.projections):
        axes = projection.axes @ components.decompose_view(index)[1][:, :rank]
        projections.append(projection._replace(axes=axes / np.sqrt(len(axes))))
    size = choose_subsample_size(data.n_samples, rank * len(projections))
    project = partial(
        _project_block,
        builder,
        projections,
        draw_subsample(data.n_samples, size, data.options.seed),
    )
    blocks = restore_discrete_views(data, builder.likelihoods).blocks.map(project)
    return concatenate_blocks(blocks.compute(name="scores", checkpoint=True))


def _project_block(
    builder: BatchBuilder, projections: list[Projection], indices: np.ndarray, rows: RowBlock
) -> RowBlock:
    projected = [project_views(projections, batch) for batch in builder(rows)]
    scores = {
        name: np.vstack(
            [
                np.where(is_present[:, [index]], views[index], np.nan)
                for views, is_present in projected
            ]
        )
        for index, name in enumerate(builder.likelihoods)
    }
    return RowBlock(rows.indices, rows.values | scores).select_samples(indices)


def _test_views_by_design(scheme: ResamplingScheme, rows: RowBlock, names: list[str]) -> np.ndarray:
    """Return whether each view shares a component with the others, by a permutation test."""
    design, is_significant = SubsampleDesign.from_rows(scheme, rows), []
    for name in names[:1] if len(names) == 2 else names:
        own, others = rows[name], np.hstack([rows[other] for other in names if other != name])
        is_paired = np.isfinite(own).any(axis=1) & np.isfinite(others).any(axis=1)
        views = [own[is_paired], np.nan_to_num(others[is_paired])]
        samples = (
            design.take(is_paired).prepare_test(views, per_feature=False) if is_paired.any() else []
        )
        is_significant.append(count_shared_components(samples, 1, scheme.seed).shared_count > 0)
    return np.resize(is_significant, len(names))


def _test_view_pairs(components: PrincipalComponents, dof_fraction: float) -> np.ndarray:
    """Return the p-values of Pillai's trace of each pair's leading components, at several ranks.

    `dof_fraction` is the fraction of the degrees of freedom that the design leaves.
    """
    scatter, overlaps = components.scatter, components.overlaps
    whitenings = [_whiten_scores(components, index) for index in range(len(overlaps))]
    p_values = 1 - np.eye(len(overlaps))
    for first, second in combinations(range(len(overlaps)), 2):
        products = whitenings[first].T @ scatter @ whitenings[second]
        if overlaps[first, second] and products.size:
            squares = products**2 * dof_fraction / overlaps[first, second]
            blocks = [squares[:rank, :rank] for rank in TESTED_RANKS]
            smallest = min(chdtrc(block.size, block.sum()) for block in blocks)
            p_values[first, second] = p_values[second, first] = min(len(blocks) * smallest, 1)
    return p_values


def _whiten_scores(components: PrincipalComponents, index: int) -> np.ndarray:
    """Return the map from all scores to one view's whitened components, in descending order."""
    variances, axes = components.decompose_view(index)
    selection = np.eye(len(components.scatter))[:, components.score_views == index]
    return selection @ (axes / np.sqrt(variances))
