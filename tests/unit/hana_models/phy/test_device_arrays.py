"""Run-length expansion."""

import numpy as np
import torch

from hana_models.phy.device_arrays import RunExpander


def test_runs_expand_in_row_major_order_and_skip_empty_runs():
    runs = RunExpander(np.array([[2, 0], [1, 3]]), torch.device("cpu"))
    values = np.array([[10, 20], [30, 5]])
    assert runs.repeat_values(values).tolist() == [10, 10, 30, 5, 5, 5]
    assert runs.concatenate_ranges(values).tolist() == [10, 11, 30, 5, 6, 7]


def test_gradient_of_a_run_sums_over_its_elements():
    values = torch.ones(3, requires_grad=True)
    RunExpander(np.array([2, 0, 3]), torch.device("cpu")).repeat_values(values).sum().backward()
    assert values.grad.tolist() == [2, 0, 3]
