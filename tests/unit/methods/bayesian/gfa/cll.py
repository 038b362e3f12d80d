"""The four views of the leukemia study of Dietrich et al. (2018), and held-out drug profiles."""

import numpy as np
import pandas as pd
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold

import daskdep

VIEW_NAMES = ("drugs", "methylation", "mrna", "mutations")
MARKERS = ["IGHV", "trisomy12"]


def load_views(data_directory):
    """Return tables with a row for each of the 200 patients, which is NaN if a view lacks it."""
    tables = {
        name: pd.read_csv(data_directory / "cll" / f"{name}.csv.gz", index_col=0)
        for name in VIEW_NAMES
    }
    return {name: table.reindex(tables["mutations"].index) for name, table in tables.items()}


def correlate_markers(views, factors):
    """Return each marker's largest absolute correlation with a factor."""
    table = pd.DataFrame(np.asarray(factors), views["mutations"].index)
    return [table.corrwith(views["mutations"][name]).abs().max() for name in MARKERS]


def score_held_out_drugs(views, seed=0):
    """Return R² over five folds of patients, of gfa and of ridge regression on methylation."""
    drugs, methylation = views["drugs"].to_numpy(), views["methylation"].to_numpy()
    rows = np.flatnonzero(~np.isnan(drugs[:, 0] + methylation[:, 0]))
    predictions = np.full((2, *drugs.shape), np.nan)
    for train, test in KFold(5, shuffle=True, random_state=seed).split(rows):
        training_views = views | {"drugs": views["drugs"].copy()}
        training_views["drugs"].iloc[rows[test]] = np.nan
        predicted = daskdep.predict(daskdep.gfa(training_views), **training_views)[
            "drugs/predicted"
        ]
        ridge = RidgeCV(np.logspace(-1, 6, 22)).fit(methylation[rows[train]], drugs[rows[train]])
        predictions[:, rows[test]] = predicted[rows[test]], ridge.predict(methylation[rows[test]])
    return [
        r2_score(drugs[rows], item[rows], multioutput="variance_weighted") for item in predictions
    ]
