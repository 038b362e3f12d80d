"""A labeled table and a second view in reverse row order, for tests of file formats."""

import numpy as np
import pandas as pd

import daskdep
from daskdep.contract.examples import make_correlated_views

X, Y = make_correlated_views(np.random.default_rng(0), 240, (4, 3))
SAMPLE_IDS = [f"{row:03}" for row in range(240)]
TABLE = pd.DataFrame((X * 900).round(2), pd.Index(SAMPLE_IDS, name="id"), list("abcd"))
Y_TABLE = pd.DataFrame(Y, SAMPLE_IDS)[::-1]
CSV = TABLE.to_csv()


def fit_cca(x, y=Y_TABLE, **parameters):
    return daskdep.cca(x, y, **parameters)


def write_file(directory, content, name="table.csv"):
    path = directory / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path
