"""Running a job over a data set: resuming it after an interruption, and writing its files."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from hana_imaging.files import require_writable, write_transaction
from hana_imaging.output_policy import OutputPolicy
from hana_imaging.provenance import PROVENANCE_TAG, ResultKind, compute_provenance_tag, write_arrays
from hana_imaging.reporting.results import (
    SCORES_SUFFIX,
    Row,
    read_arrays,
    write_csv,
    write_results,
    write_scores,
)
from hana_models.data.datasets import ImageDataset
from hana_models.evaluation import executors
from hana_models.evaluation.aggregation import build_rows, build_summary
from hana_models.evaluation.image_writer import ImageWriter
from hana_models.evaluation.job import EvaluationJob, Scores
from hana_models.evaluation.metrics import UserMetric
from hana_models.evaluation.targets import CodecTarget
from hana_models.inference import iterate_batches

DEFAULT_OUTPUT = Path("results.json")
SAVE_INTERVAL_S = 30
"""Partial scores are saved this often, so a killed process loses at most this and one batch."""


class EvaluationResult(NamedTuple):
    """The rows and the summary of a result file, and the scores that they were computed from."""

    rows: list[Row]
    summary: list[Row]
    scores: Scores


class ResultFiles:
    """An evaluation's JSON file, and its CSV and scores sidecars."""

    def __init__(self, path: Path | None, output_policy: OutputPolicy, command: str) -> None:
        """Reserve the JSON file, and check that it is writable.

        Args:
            path: The JSON file. With None, `write_files` uses `DEFAULT_OUTPUT`, with a numeric
                suffix if that holds another evaluation.
            output_policy: The command's output policy.
            command: The command line to record in the JSON file.
        """
        self.command = command
        self._output_policy = output_policy
        self._is_default = path is None
        self.json_path = (
            output_policy.reserve_path(path, ResultKind.RESULTS, (".json",))
            if path
            else DEFAULT_OUTPUT
        )
        require_writable(self.json_path)

    def reserve_partial_file(self, job: EvaluationJob) -> tuple[Path, str]:
        """Reserve the file for partial scores, and return its path and provenance tag.

        Args:
            job: The job. Its digest is in the file name, so that jobs do not overwrite each other.
        """
        return self._output_policy.reserve_sidecar(self.json_path, f".{job.digest[:8]}.partial.npz")

    def write_files(self, result: EvaluationResult, data: ImageDataset, job: EvaluationJob) -> None:
        """Write the three files in one transaction.

        The names are chosen only now, so that concurrent evaluations do not get the same ones.

        Args:
            result: The contents of the files.
            data: The images, whose file names are stored with the scores.
            job: The job, whose digest determines the provenance tag.
        """
        provenance_tag = compute_provenance_tag(job.digest)
        if self._is_default:
            sidecars = (".csv", SCORES_SUFFIX)
            [self.json_path] = self._output_policy.reserve_default_paths(
                Path(), self.json_path.stem, [".json"], provenance_tag, sidecars
            )
        self.csv_path, csv_tag = self._output_policy.reserve_sidecar(self.json_path, ".csv")
        self.scores_path, scores_tag = self._output_policy.reserve_sidecar(
            self.json_path, SCORES_SUFFIX
        )
        rows = result.rows
        names = np.array(data.file_names or range(len(data.images)))
        scores_name = self.scores_path.name
        with write_transaction():
            write_scores(self.scores_path, rows, result.scores | {"pictures": names}, scores_tag)
            write_csv(self.csv_path, rows, csv_tag)
            write_results(
                self.json_path,
                rows,
                result.summary,
                provenance_tag,
                command=self.command,
                scores=scores_name,
            )


@dataclass
class EvaluationProgress:
    """The partial scores of a job, and the optional file in which they are saved."""

    job: EvaluationJob
    data: ImageDataset
    path: Path | None = None
    provenance_tag: str = PROVENANCE_TAG

    def __post_init__(self) -> None:
        """Load the file's scores if they belong to the same job on the same images."""
        image_count = len(self.data.images)
        self.scores = self.job.allocate_scores(image_count)
        self.is_scored = np.zeros(image_count, bool)
        stored = read_arrays(self.path) if self.path else {}
        if str(stored.get("study")) == self.job.digest:
            self.scores = {key: stored[key] for key in self.scores}
            self.is_scored = stored["done"]

    def score_remaining(
        self,
        ray_address: str | None = None,
        show_progress: bool = False,
        image_writer: ImageWriter | None = None,
    ) -> Scores:
        """Score the remaining images, in the same batches as an uninterrupted run.

        Args:
            ray_address: The address of a Ray cluster, or None to run in this process.
            show_progress: Whether to show a progress bar on a terminal.
            image_writer: Saves the received images. An image whose files are missing is sent again.

        Returns:
            The scores of all images.
        """
        if self.is_scored.any() and not self._is_current():
            self.is_scored[:] = False
        on_received = None
        if image_writer:
            on_received = image_writer.write_batch
            for index in np.flatnonzero(self.is_scored).tolist():
                self.is_scored[index] = image_writer.has_files(index)
        batches = iterate_batches(self.data.images, self.job.device, self.is_scored)
        job = self.job
        last_save_time = time.monotonic()
        scored_batches = (
            executors.run_on_ray(job, batches, ray_address, on_received)
            if ray_address
            else executors.run_locally(job, batches, on_received)
        )
        image_count = len(self.is_scored)
        scored_count = int(self.is_scored.sum())
        with tqdm(
            total=image_count,
            initial=scored_count,
            unit="image",
            disable=None if show_progress else True,
        ) as bar:
            for indices, batch_scores in scored_batches:
                for key, values in batch_scores.items():
                    self.scores[key][:, indices] = values
                self.is_scored[indices] = True
                bar.update(len(indices))
                if time.monotonic() - last_save_time >= SAVE_INTERVAL_S:
                    self.save_scores()
                    last_save_time = time.monotonic()
        return self.scores

    def _is_current(self) -> bool:
        """Return whether the first batch, which is always scored first, reproduces its scores.

        A user's function can depend on state outside its fingerprint, such as a file.
        """
        user_keys = [key for key, item in self.job.metrics.items() if isinstance(item, UserMetric)]
        if not (user_keys or self.job.points[0].settings["propagate"]):
            return True
        indices, pixels = next(iterate_batches(self.data.images, self.job.device))
        scores = self.job.score_batch(indices, pixels)
        stored = {key: values[:, indices] for key, values in self.scores.items()}
        return np.allclose(scores["psnr_db"], stored["psnr_db"], rtol=0, atol=1e-4) and all(
            np.allclose(scores[key], stored[key], rtol=1e-5, atol=0) for key in user_keys
        )

    def save_scores(self) -> bool:
        """Save the partial scores if there are any and `path` is set, and return whether it did."""
        if not (self.path and self.is_scored.any()):
            return False
        state = {"study": np.array(self.job.digest), "done": self.is_scored}
        write_arrays(self.path, self.scores | state, self.provenance_tag)
        return True


def run_job(
    job: EvaluationJob,
    data: ImageDataset,
    files: ResultFiles | None = None,
    ray_address: str | None = None,
    print_status: Callable[[str], object] | None = None,
    image_directory: Path | None = None,
) -> EvaluationResult:
    """Run or resume a job, and write its result files. On an error, save the partial scores.

    Args:
        job: The job to run.
        data: The images that the job was built for.
        files: The output files, or None to write nothing.
        ray_address: The address of a Ray cluster, or None to run in this process.
        print_status: Receives status messages. If given, a progress bar is shown too.
        image_directory: Where to save the received images, or None to discard them.
    """
    image_writer = ImageWriter(image_directory, job, data) if image_directory else None
    progress = (
        EvaluationProgress(job, data, *files.reserve_partial_file(job))
        if files
        else EvaluationProgress(job, data)
    )
    if print_status and progress.is_scored.any():
        print_status(
            f"resuming after {progress.is_scored.sum()} of {len(progress.is_scored)} images"
        )
    try:
        with _use_eval_mode(job):
            scores = progress.score_remaining(ray_address, bool(print_status), image_writer)
        result = EvaluationResult(build_rows(job, scores), build_summary(job, scores), scores)
        if files:
            files.write_files(result, data, job)
    except BaseException:
        if progress.save_scores() and print_status:
            print_status(f"saved partial scores to {progress.path}; repeat the command to resume")
        raise
    if progress.path:
        progress.path.unlink(missing_ok=True)
    return result


@contextmanager
def _use_eval_mode(job: EvaluationJob) -> Iterator[None]:
    """Put the job's codecs in evaluation mode, and restore each module's mode afterwards."""
    targets = (target for point in job.points for target in point.targets.values())
    codecs = {target.codec for target in targets if isinstance(target, CodecTarget)}
    modes = {module: module.training for codec in codecs for module in codec.modules()}
    try:
        for module in modes:
            module.training = False
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
