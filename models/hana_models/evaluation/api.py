"""The library interface to evaluation, exported as `hana_models.evaluate`."""

import os
from collections.abc import Iterable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import torch

from hana.errors import InvalidInput
from hana.grid import build_grid, convert_to_list
from hana.settings import REFERENCE_ERROR_VARIANCES, REFERENCE_SNR_DB, require_type
from hana_imaging.output_policy import OutputPolicy
from hana_imaging.reporting.results import PER_IMAGE_KEY, Row
from hana_models.codec import Codec
from hana_models.data.datasets import DataSource, load_dataset
from hana_models.devices import select_device
from hana_models.evaluation.metrics import MetricArgument
from hana_models.evaluation.planning import (
    EvaluationRequest,
    ModelArgument,
    build_job,
    load_systems,
)
from hana_models.evaluation.runner import ResultFiles, run_job
from hana_models.evaluation.targets import PropagateFunction, load_propagate_function
from hana_models.evaluation.waveform import build_waveform_grid


def evaluate(
    models: ModelArgument | Iterable[ModelArgument],
    data: DataSource,
    *,
    ratio: float | Iterable[float | None] | None = None,
    pilots: int | Iterable[int | None] | None = None,
    modulation: str | Iterable[str] | None = None,
    code_rate: float | Iterable[float] | None = None,
    csi: str | Iterable[str] = "finetuned",
    propagate: PropagateFunction | str | None = None,
    waveform: str | None = None,
    carrier_offset: float | Iterable[float] | None = None,
    clock_offset_ppm: float | Iterable[float] | None = None,
    delay: float | Iterable[float] | None = None,
    draws: int = 1,
    seed: int = 0,
    metrics: MetricArgument | Iterable[MetricArgument] = ("ms_ssim",),
    split: str = "test",
    limit: int | None = None,
    device: torch.device | str | None = None,
    per_picture: bool = False,
    output: str | os.PathLike[str] | None = None,
    save_images: str | os.PathLike[str] | None = None,
    force: bool = False,
    **channel: Any,
) -> list[Row]:
    """Score systems on images, and return the rows that `hana-models eval` would write.

    Every combination of the listed settings is evaluated.

    Args:
        models: One or more codecs, schemes, compressors, bounds, or arguments of `load`.
        data: A directory or a tensor of images.
        ratio: The bandwidth ratios. None selects each system's default.
        pilots: The pilot counts. None selects each system's default.
        modulation: The fixed modulations of digital links, such as "16qam". None adapts it.
        code_rate: The fixed LDPC code rates, which `modulation` requires.
        csi: The CSI conditions: "perfect", "direct" or "finetuned".
        propagate: A function `(channel, x)` that replaces `channel.propagate(x)`, on the CPU, or
            `file.py:function`. The rows' "propagate" holds its name and fingerprint.
        waveform: "ofdm" sends each image through the modem. The default array is then 1x1.
        carrier_offset: The modem's carrier offsets, in cycles per sample.
        clock_offset_ppm: Its sample clock offsets.
        delay: Its delays, in samples.
        draws: The number of channel realizations per image.
        seed: The seed of the channel realizations.
        metrics: The quality metrics to compute in addition to PSNR: built-in names, and functions
            `f(received, original[, labels])` or `file.py:function` that return one value per
            image. A dict such as `{"accuracy": f}` names its functions.
        split: The split of the data set.
        limit: The maximum number of images.
        device: The device on which named models are loaded. The default is that of the first codec
            in `models`, or the CPU.
        per_picture: Whether each row gets a "per_picture" entry, which maps each measure to an
            array [images, draws].
        output: A .json path. If given, the command's result files are written too.
        save_images: A directory for the received images, with a subdirectory for each row.
        force: Whether `output` may replace a file that is not an evaluation result.
        **channel: Channel settings such as `snr_db=[0, 10]`, `sigma_e2=0.05` or `fading="cdl-c"`,
            each a value or a list. The default is the reference grid.
    """
    model_list = (
        list(models) if isinstance(models, Iterable) and not isinstance(models, str) else [models]
    )
    if not model_list:
        raise InvalidInput("models is empty, expected at least one model")
    metric_list: list[Any] = [metrics]
    if not (callable(metrics) or isinstance(metrics, Mapping)):
        metric_list = convert_to_list("metrics", metrics) if metrics else []
    if save_images is not None:
        require_type("save_images", save_images, str | os.PathLike, "a path")
    if limit is not None:
        require_type("limit", limit, Integral, "an integer")
        if limit < 1:
            raise InvalidInput(f"limit must be at least 1, not {limit}")
    channel = {key: value for key, value in channel.items() if value is not None}
    channel.setdefault("snr_db", REFERENCE_SNR_DB)
    if waveform is None and not channel.keys() & {"sigma_e", "sigma_e2", "error_variance"}:
        channel["sigma_e2"] = REFERENCE_ERROR_VARIANCES
    request = EvaluationRequest(
        models=model_list,
        channels=build_grid(**channel),
        csi_conditions=convert_to_list("csi", csi),
        ratios=convert_to_list("ratio", ratio),
        pilot_counts=convert_to_list("pilots", pilots),
        modulations=convert_to_list("modulation", modulation),
        code_rates=convert_to_list("code_rate", code_rate),
        seed=seed,
        draw_count=draws,
        waveforms=build_waveform_grid(
            waveform, carrier_offset=carrier_offset, clock_offset_ppm=clock_offset_ppm, delay=delay
        ),
        metrics=metric_list,
        propagate=None if propagate is None else load_propagate_function(propagate),
    )
    files = None
    if output is not None:
        require_type("output", output, str | os.PathLike, "a path")
        files = ResultFiles(Path(output), OutputPolicy([], force), "hana_models.evaluate")
    device = device or next(
        (model.device for model in model_list if isinstance(model, Codec)), "cpu"
    )
    device = select_device(str(device))
    images = load_dataset(data, split, limit)
    job = build_job(request, load_systems(request, device), images, device)
    image_directory = None if save_images is None else Path(save_images)
    result = run_job(job, images, files, image_directory=image_directory)
    if per_picture:
        for index, row in enumerate(result.rows):
            row[PER_IMAGE_KEY] = {key: values[index] for key, values in result.scores.items()}
    return result.rows
