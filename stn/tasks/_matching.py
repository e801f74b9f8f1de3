"""Scores that compare clusters with classes, from a table of counts (clusters, classes)."""

import numpy as np
import torch
from torch import Tensor


def matched_total(table: Tensor) -> float:
    """Return the largest sum of entries of `table` of which no two share a row or a column.

    This is the Hungarian algorithm. SciPy has it too, but is not a dependency.
    """
    costs = -(table if len(table) <= table.shape[1] else table.T).numpy()
    rows, columns = costs.shape
    # The extra last column is where the search for each row's augmenting path starts.
    row_of = np.full(columns + 1, -1)
    row_prices, column_prices = np.zeros(rows), np.zeros(columns + 1)
    for row in range(rows):
        row_of[columns], column = row, columns
        slack, previous = np.full(columns + 1, np.inf), np.full(columns + 1, columns)
        visited = np.zeros(columns + 1, bool)
        while row_of[column] >= 0:
            visited[column], current = True, row_of[column]
            reduced = np.append(costs[current], np.inf) - row_prices[current] - column_prices
            closer = ~visited & (reduced < slack)
            slack[closer], previous[closer] = reduced[closer], column
            column = int(np.where(visited, np.inf, slack).argmin())
            change = slack[column]
            row_prices[row_of[visited]] += change
            column_prices[visited] -= change
            slack[~visited] -= change
        while column != columns:
            row_of[column], column = row_of[previous[column]], previous[column]
    matched = np.flatnonzero(row_of[:columns] >= 0)
    return float(-costs[row_of[matched], matched].sum())


def normalized_mutual_information(table: Tensor) -> float:
    """Return the mutual information of rows and columns, divided by their mean entropy."""
    joint = table / table.sum()
    rows, columns, both = (
        float(torch.special.entr(each).sum()) for each in (joint.sum(1), joint.sum(0), joint)
    )
    return 2 * (rows + columns - both) / (rows + columns) if rows + columns > 1e-12 else 1.0
