"""A running mean rounds at every term, zeros included."""

import numpy as np
from building import case_of, kinds

WIDTH, EPS = 4096, 0.5


def running_mean(row):
    mean = np.float32(0)
    for count, value in enumerate(row, 1):
        mean += (value - mean) / np.float32(count)
    return mean


def test_welfords_mean_of_a_row_that_is_mostly_zeros_is_within_the_bound():
    row = np.zeros(WIDTH, np.float32)
    row[:2] = 1, 0.75
    options = {"normalized_shape": (WIDTH,), "eps": EPS}
    case = case_of("layer_norm", options=options, input=row, grad=np.zeros(WIDTH))

    def kinds_with(mean):
        output = (row - np.float64(mean)) / np.sqrt(row.astype(float).var() + EPS)
        return kinds(case, output=output, input=np.zeros(WIDTH))

    assert kinds_with(running_mean(row)) == []
    assert kinds_with(row[1:].sum() / WIDTH) == ["wrong-value"]
