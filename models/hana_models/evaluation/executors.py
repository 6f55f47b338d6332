"""Executors that score a job's batches, in this process or on a Ray cluster."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hana.errors import HanaError
from hana_models.evaluation.job import EvaluationJob, ImageCallback, Scores
from hana_models.registry import get_plugin_modules

Batches = Iterable[tuple[list[int], Tensor]]
ScoredBatches = Iterator[tuple[list[int], Scores]]
TASKS_PER_WORKER = 2
"""One task runs and one is queued. More would only hold decoded images in memory."""


class _TaskResult(NamedTuple):
    """A batch's scores, and its received images by point and draw if they were requested."""

    scores: Scores
    images: dict[tuple[int, int], np.ndarray]


def run_locally(
    job: EvaluationJob, batches: Batches, on_received: ImageCallback | None = None
) -> ScoredBatches:
    """Score the batches sequentially, and yield the image indices and scores of each.

    Args:
        job: The job to run.
        batches: Pairs of image indices and pixels, uint8 [B, H, W, 3].
        on_received: Called with the received images of each batch, point and draw.
    """
    for indices, pixels in batches:
        yield indices, job.score_batch(indices, pixels, on_received)


def run_on_ray(
    job: EvaluationJob, batches: Batches, address: str, on_received: ImageCallback | None = None
) -> ScoredBatches:
    """Score each batch in a Ray task, and yield the image indices and scores of each, in order.

    Weights and images are sent through Ray, so the workers need no files.

    Args:
        job: The job to run.
        batches: Pairs of image indices and pixels, uint8 [B, H, W, 3].
        address: The cluster's address, as `ray.init` accepts it.
        on_received: As in `run_locally`. It is called in this process.
    """
    if not find_spec("ray"):
        raise HanaError("--ray needs the 'ray' extra: pip install '.[ray]'")
    import ray

    def collect_result(indices: list[int], result_ref: ray.ObjectRef) -> tuple[list[int], Scores]:
        result = ray.get(result_ref)
        if on_received:
            for (point_index, draw_index), pixels in result.images.items():
                on_received(point_index, draw_index, indices, torch.tensor(pixels))
        return indices, result.scores

    for module in get_plugin_modules():
        ray.cloudpickle.register_pickle_by_value(module)
    try:
        ray.init(address, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
    except ray.exceptions.AuthenticationError as error:  # a subclass of ConnectionError
        raise HanaError(f"Ray at {address!r} requires a valid token: {error}") from error
    except (ConnectionError, ValueError) as error:
        raise HanaError(f"cannot reach a Ray cluster at {address!r}: {error}") from error
    try:
        uses_gpu = job.device.type == "cuda"
        # Without max_calls=0, Ray starts a new worker for every task that uses a GPU.
        task = ray.remote(num_gpus=int(uses_gpu), max_calls=0)(_score_batch)
        job_ref = ray.put(job)
        pending: deque[tuple[list[int], ray.ObjectRef]] = deque()
        for indices, pixels in batches:
            result_ref = task.remote(job_ref, indices, pixels.numpy(), on_received is not None)
            pending.append((indices, result_ref))
            worker_count = ray.cluster_resources().get("GPU" if uses_gpu else "CPU", 1)
            if len(pending) >= TASKS_PER_WORKER * worker_count:
                yield collect_result(*pending.popleft())
        while pending:
            yield collect_result(*pending.popleft())
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, HanaError):
            raise error.cause from None
        raise
    finally:
        ray.shutdown()


def _score_batch(
    job: EvaluationJob, indices: list[int], pixels: np.ndarray, keep_images: bool
) -> _TaskResult:
    images = {}

    def store_images(point_index: int, draw_index: int, _: list[int], received: Tensor) -> None:
        images[point_index, draw_index] = received.numpy()

    scores = job.score_batch(indices, torch.tensor(pixels), store_images if keep_images else None)
    return _TaskResult(scores, images)
