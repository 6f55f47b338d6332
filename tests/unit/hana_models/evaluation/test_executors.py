"""The Ray executor, against a mock of Ray."""

import sys
from unittest.mock import MagicMock

import pytest
import torch

from hana.errors import HanaError
from hana_models.evaluation import executors


def test_ray_authentication_error_is_reported(monkeypatch):
    ray = pytest.importorskip("ray")
    error = ray.exceptions.AuthenticationError("The client has no token")
    monkeypatch.setattr(ray, "init", MagicMock(side_effect=error))
    with pytest.raises(HanaError, match="requires a valid token: The client has no token"):
        next(executors.run_on_ray(MagicMock(), [], "auto"))


def test_ray_reuses_gpu_workers_and_limits_batches_in_flight(monkeypatch):
    ray = MagicMock()
    consumed_indices = []
    ray.cluster_resources.return_value = {"GPU": 2, "CPU": 64}
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setattr(executors, "find_spec", lambda _: True)
    batches = (consumed_indices.append(index) or ([index], torch.zeros(1)) for index in range(20))
    scored = executors.run_on_ray(MagicMock(device=torch.device("cuda")), batches, "local")
    in_flight_counts = [len(consumed_indices) - index for [index], _ in scored]
    assert len(in_flight_counts) == 20 and max(in_flight_counts) == 4
    ray.remote.assert_called_once_with(num_gpus=1, max_calls=0)
