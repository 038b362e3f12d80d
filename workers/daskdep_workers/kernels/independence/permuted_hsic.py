"""HSIC of kernel matrices, with the rows of every view but the first permuted."""

import numpy as np

from daskdep_workers.kernels.compiled import compile_lazily


def compute_permuted_hsic(matrices: np.ndarray, permutations: np.ndarray) -> np.ndarray:
    """Return HSIC, up to an additive constant, for each draw of `permutations[draw, view - 1]`."""
    n, row_means = matrices.shape[1], matrices.mean(axis=2)
    permuted_means = [means[permutations[:, view]] for view, means in enumerate(row_means[1:])]
    product_sums = _sum_permuted_products(matrices, permutations.astype(np.uint32))
    return product_sums / n**2 - 2 / n * (np.prod(permuted_means, axis=0) @ row_means[0])


@compile_lazily
def _sum_permuted_products(matrices: np.ndarray, permutations: np.ndarray) -> np.ndarray:
    """Sum the elementwise product of the permuted matrices, using their lower triangles."""
    view_count, row_count = matrices.shape[:2]
    sums, buffer = np.zeros(len(permutations)), np.empty(row_count)
    for draw in range(len(permutations)):
        for row in range(row_count):
            product = matrices[0, row]
            for view in range(1, view_count - 1):
                order = permutations[draw, view - 1]
                factor = matrices[view, order[row]]
                for column in range(row + 1):
                    buffer[column] = product[column] * factor[order[column]]
                product = buffer
            order = permutations[draw, view_count - 2]
            factor = matrices[view_count - 1, order[row]]
            off_diagonal = 0.0
            for column in range(row):
                off_diagonal += product[column] * factor[order[column]]
            sums[draw] += 2 * off_diagonal + product[row] * factor[order[row]]
    return sums
