"""Counts for each pair of a feature of x and one of y, given as features by samples of codes."""

import numpy as np

from daskdep_workers.kernels.compiled import compile_lazily


@compile_lazily
def compute_contingency_tables(
    x: np.ndarray, y: np.ndarray, x_code_count: int, y_code_count: int
) -> np.ndarray:
    """Return the counts by feature of x, feature of y, code of x and code of y."""
    tables = np.zeros((len(x), len(y), x_code_count, y_code_count), np.int64)
    for x_feature in range(len(x)):
        for y_feature in range(len(y)):
            table = tables[x_feature, y_feature]
            for sample in range(x.shape[1]):
                table[x[x_feature, sample], y[y_feature, sample]] += 1
    return tables


@compile_lazily
def compute_kendall_scores(
    x: np.ndarray, y: np.ndarray, x_code_count: int, y_code_count: int
) -> np.ndarray:
    """Return the number of concordant minus discordant pairs of samples.

    The samples are visited in order of x, and a Fenwick tree counts the earlier codes of y. A code
    equal to the code count marks a missing value.
    """
    scores = np.zeros((len(x), len(y)), np.int64)
    tree, code_counts = np.empty(y_code_count + 1, np.int32), np.empty(y_code_count + 1, np.int32)
    for x_feature in range(len(x)):
        order = np.argsort(x[x_feature])
        x_codes = x[x_feature][order]
        observed_count = np.searchsorted(x_codes, x_code_count)
        for y_feature in range(len(y)):
            tree[:], code_counts[:] = 0, 0
            y_codes, inserted_count, score = y[y_feature][order], 0, 0
            for sample in range(observed_count):
                if y_codes[sample] == y_code_count:
                    continue
                while x_codes[inserted_count] < x_codes[sample]:  # Excludes the ties in x.
                    code_counts[y_codes[inserted_count]] += 1
                    node = np.int64(y_codes[inserted_count]) + 1
                    while node <= y_code_count:
                        tree[node] += 1
                        node += node & -node
                    inserted_count += 1
                node, smaller_count = np.int64(y_codes[sample]), 0
                while node > 0:
                    smaller_count += tree[node]
                    node &= node - 1
                earlier_count = inserted_count - code_counts[y_code_count]
                score += 2 * smaller_count + code_counts[y_codes[sample]] - earlier_count
            scores[x_feature, y_feature] = score
    return scores


@compile_lazily
def compute_pair_rank_sums(
    x: np.ndarray, y: np.ndarray, x_code_count: int, y_code_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Rank each pair's complete samples. A code equal to the code count marks a missing value.

    Return the sums of the products of the mid-ranks, which are scaled from -0.5 to 0.5. Return
    also, by view, the sums of their powers 0 to 4 and the numbers of ordered tied pairs and
    triples.
    """
    products, sums = np.zeros((len(x), len(y))), np.zeros((2, 7, len(x), len(y)))
    ranks = np.empty((2, max(x_code_count, y_code_count) + 1))
    for x_feature in range(len(x)):
        for y_feature in range(len(y)):
            x_codes, y_codes, total, product = x[x_feature], y[y_feature], 0, 0.0
            ranks[:] = 0
            for sample in range(len(x_codes)):
                is_complete = (x_codes[sample] < x_code_count) & (y_codes[sample] < y_code_count)
                ranks[0, x_codes[sample]] += is_complete
                ranks[1, y_codes[sample]] += is_complete
                total += is_complete
            for view in range(2):
                below = squares = cubes = fourth_powers = pairs = triples = 0.0
                for code in range(y_code_count if view else x_code_count):
                    count = ranks[view, code]
                    rank = ranks[view, code] = (below + (count - total) / 2) / max(total, 1)
                    below += count
                    squares += count * rank**2
                    cubes += count * rank**3
                    fourth_powers += count * rank**4
                    pairs += count * (count - 1)
                    triples += count * (count - 1) * (count - 2)
                own = below, 0.0, squares, cubes, fourth_powers, pairs, triples
                for index in range(len(own)):
                    sums[view, index, x_feature, y_feature] = own[index]
            for sample in range(len(x_codes)):
                product += ranks[0, x_codes[sample]] * ranks[1, y_codes[sample]]
            products[x_feature, y_feature] = product
    return products, sums
