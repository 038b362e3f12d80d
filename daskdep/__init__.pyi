from daskdep.errors import InputError as InputError
from daskdep.errors import JobError as JobError
from daskdep.ingestion import ingest as ingest
from daskdep.jobs.job import Job as Job
from daskdep.jobs.job import submit as submit
from daskdep.jobs.job_file import submit_file as submit_file
from daskdep.methods.bayesian.bayesian_cca import bayesian_cca as bayesian_cca
from daskdep.methods.bayesian.local_cca import local_cca as local_cca
from daskdep.methods.bayesian.probabilistic_cca import probabilistic_cca as probabilistic_cca
from daskdep.methods.canonical.cca import cca as cca
from daskdep.methods.canonical.deca import deca as deca
from daskdep.methods.canonical.fuse import fuse as fuse
from daskdep.methods.canonical.gaussian_bottleneck import gaussian_bottleneck as gaussian_bottleneck
from daskdep.methods.canonical.gcca import gcca as gcca
from daskdep.methods.canonical.kernel_cca import kernel_cca as kernel_cca
from daskdep.methods.canonical.sparse_cca import sparse_cca as sparse_cca
from daskdep.methods.clustering.associative_clustering import (
    associative_clustering as associative_clustering,
)
from daskdep.methods.clustering.constrained_clustering import (
    constrained_clustering as constrained_clustering,
)
from daskdep.methods.clustering.dependency_clustering import (
    dependency_clustering as dependency_clustering,
)
from daskdep.methods.clustering.hsic_clustering import hsic_clustering as hsic_clustering
from daskdep.methods.clustering.information_bottleneck import (
    information_bottleneck as information_bottleneck,
)
from daskdep.methods.decomposition.extract_features import extract_features as extract_features
from daskdep.methods.decomposition.ica import ica as ica
from daskdep.methods.independence.dependence import dependence as dependence
from daskdep.methods.independence.hsic import hsic as hsic
from daskdep.methods.independence.select_features import select_features as select_features
from daskdep.methods.manifold.kernel_sort import kernel_sort as kernel_sort
from daskdep.methods.manifold.unfold import unfold as unfold
from daskdep.methods.metric.discriminative_clustering import (
    discriminative_clustering as discriminative_clustering,
)
from daskdep.methods.metric.informative_components import (
    informative_components as informative_components,
)
from daskdep.methods.metric.learning_metric import learning_metric as learning_metric
from daskdep.methods.metric.sammon import sammon as sammon
from daskdep.methods.metric.som import som as som
from daskdep.results.estimator import Estimator as Estimator
from daskdep.results.export import export as export
from daskdep.results.plots.figure import plot as plot
from daskdep.results.plots.reporting import report as report
from daskdep.results.transform import predict as predict
from daskdep.results.transform import transform as transform

__version__: str
