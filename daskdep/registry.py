"""Maps each public name to its module, which is imported on first use."""

import difflib
import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from daskdep.contract import Method

FAMILIES = {
    "canonical": ["cca", "deca", "fuse", "gaussian_bottleneck", "gcca", "kernel_cca", "sparse_cca"],
    "bayesian": ["bayesian_cca", "gfa", "local_cca", "probabilistic_cca"],
    "independence": ["dependence", "hsic", "select_features"],
    "decomposition": ["extract_features", "ica"],
    "manifold": ["kernel_sort", "unfold"],
    "metric": [
        "discriminative_clustering",
        "informative_components",
        "learning_metric",
        "sammon",
        "som",
    ],
    "clustering": [
        "associative_clustering",
        "constrained_clustering",
        "dependency_clustering",
        "hsic_clustering",
        "information_bottleneck",
    ],
}
"""The method NAME of FAMILY is defined in `daskdep/methods/FAMILY/NAME.py`."""

METHOD_MODULES = {
    name: f"daskdep.methods.{family}.{name}" for family, names in FAMILIES.items() for name in names
}
API_MODULES = {
    "Estimator": "daskdep.results.estimator",
    "InputError": "daskdep.errors",
    "Job": "daskdep.jobs.job",
    "JobError": "daskdep.errors",
    "View": "daskdep.views.view",
    "annotate": "daskdep.results.annotation",
    "export": "daskdep.results.export",
    "ingest": "daskdep.ingestion",
    "plot": "daskdep.results.plots.figure",
    "predict": "daskdep.results.transform",
    "report": "daskdep.results.plots.reporting",
    "submit": "daskdep.jobs.job",
    "submit_file": "daskdep.jobs.job_file",
    "transform": "daskdep.results.transform",
}
"""The public names that are not methods."""


def load_all_methods() -> dict[str, Method]:
    return {name: load_method(name) for name in sorted(METHOD_MODULES)}


def load_method(name: str) -> Method:
    """Import the method `name`, which may be spelled with dashes."""
    identifier = str(name).replace("-", "_")
    if identifier not in METHOD_MODULES:
        from daskdep.errors import InputError

        candidates = difflib.get_close_matches(identifier, METHOD_MODULES) or sorted(METHOD_MODULES)
        raise InputError(f"There is no method {name!r}. Try {', '.join(candidates)}.")
    return getattr(importlib.import_module(METHOD_MODULES[identifier]), identifier)
