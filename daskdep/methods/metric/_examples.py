"""The input of the methods' declared examples."""

import numpy as np


def make_overlapping_classes(rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Return 120 samples of three overlapping classes that differ in two of four features."""
    y = rng.integers(3, size=120)
    x = rng.standard_normal((len(y), 4))
    x[:, :2] += 2.5 * np.eye(3, 2)[y]
    return {"x": x, "y": y}
