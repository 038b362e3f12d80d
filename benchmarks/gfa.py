"""Group factor analysis beside mofapy2, on held-out drug profiles, and as a large sparse job."""

import io
import time
from contextlib import redirect_stdout

import numpy as np

import daskdep
from benchmarks.harness import PeakMonitor, Row, format_seconds, make_speedup_row, start_workers
from benchmarks.single_cell import write_counts
from benchmarks.single_cell_data import draw_shared_factors
from benchmarks.views import DATA_DIRECTORY
from tests.unit.methods.bayesian.gfa import cll
from tests.unit.methods.bayesian.gfa.synthetic import (
    compute_imputation_error,
    draw_planted_data,
    match_factors,
)

FACTOR_COUNT = 15
PLANTED_SHAPES = ((200, (4000, 3000, 300)), (3000, (1000, 800, 200)))


def run_gfa(views):
    """Return the CPU time of the fit, the factors, and each view's predictions."""
    method, start = daskdep.gfa, time.process_time()
    result = method(views, n_components=FACTOR_COUNT)
    seconds, predicted = time.process_time() - start, daskdep.predict(result, **views)
    return seconds, result["factors"].values, {name: predicted[name]["predicted"] for name in views}


def run_mofa(views):
    from mofapy2.run.entry_point import entry_point

    likelihoods = ["bernoulli" if name == "mutations" else "gaussian" for name in views]
    start = time.process_time()
    with redirect_stdout(io.StringIO()):
        mofa = entry_point()
        mofa.set_data_matrix([[view.copy()] for view in views.values()], likelihoods=likelihoods)
        mofa.set_model_options(factors=FACTOR_COUNT)
        mofa.set_train_options(convergence_mode="fast", seed=0)
        mofa.build()
        mofa.run()
    seconds = time.process_time() - start
    factors, loadings = (mofa.model.nodes[name].getExpectation() for name in "ZW")
    predictions = {
        name: factors @ view_loadings.T + np.nanmean(view, axis=0)
        for (name, view), view_loadings in zip(views.items(), loadings, strict=True)
    }
    return seconds, factors, predictions


def case_planted(directory):
    """Eight factors; 10% of the values and 15% of the views are missing."""
    for n_samples, feature_counts in PLANTED_SHAPES:
        data = draw_planted_data(n_samples, feature_counts, missing_values=0.1, missing_views=0.15)
        times, factors, predictions = zip(run_gfa(data.views), run_mofa(data.views), strict=True)
        case = f"{n_samples:,} × {feature_counts}"
        yield make_speedup_row(case, times[0], "mofapy2", times[1])
        yield Row(
            "  imputation RMSE",
            *(f"{compute_imputation_error(data, item):.4f}" for item in predictions),
        )
        yield Row(
            "  mean r of the factors",
            *(f"{match_factors(data.factors, item)[2].mean():.3f}" for item in factors),
        )


def case_cll(directory):
    views = cll.load_views(DATA_DIRECTORY)
    arrays = {name: view.to_numpy(float) for name, view in views.items()}
    times, factors, _ = zip(run_gfa(arrays), run_mofa(arrays), strict=True)
    yield make_speedup_row("cll", times[0], "mofapy2", times[1])
    yield Row(
        "  r with IGHV and trisomy 12",
        *(f"{np.round(cll.correlate_markers(views, item), 2)}" for item in factors),
    )
    score, ridge_score = cll.score_held_out_drugs(views)
    yield Row("  R² of held-out drug profiles", f"{score:.3f}", f"RidgeCV: {ridge_score:.3f}")


def case_sparse_job(directory, cell_count=100_000):
    """Raw counts with 10 shared and 20 private factors per view, on two workers of 2 GB."""
    shared, views = draw_shared_factors(int(cell_count), 0), {}
    for name, feature_count, density in (("rna", 8000, 0.07), ("atac", 25_000, 0.03)):
        views[name], _ = write_counts(directory / f"{name}.zarr", shared, feature_count, density)
    with start_workers(2, "2GB") as client, PeakMonitor(client) as peak:
        start, out = time.perf_counter(), directory / "out.zarr"
        result = daskdep.submit(
            "gfa", views, out=out, scheduler=client, n_components=FACTOR_COUNT
        ).result()
        seconds = time.perf_counter() - start
    correlations = match_factors(shared, result["factors"].values)[2]
    yield Row(
        f"{len(shared):,} × (8,000 + 25,000)",
        f"{format_seconds(seconds)}, peak {peak.megabytes:.0f} MB",
    )
    yield Row(
        "  factors, and shared ones", f"{result['factors'].shape[1]}, {int(result['n_shared'])}"
    )
    yield Row("  r of the planted shared factors", f"{np.sort(correlations).round(2)}")
