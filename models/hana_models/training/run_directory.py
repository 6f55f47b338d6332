"""What a run stores: each stage's best weights, the state to resume from, and the history."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from hana.errors import HanaError, InvalidInput
from hana_imaging.files import write_transaction
from hana_imaging.provenance import compute_provenance_tag
from hana_imaging.reporting.results import Row, write_csv
from hana_models.checkpoint import read_tensors, save_checkpoint, write_tensors
from hana_models.recipe import Stage
from hana_models.system import System
from hana_models.training.config import TrainingConfig

STATE_FILENAME = "resume.state"


@dataclass
class StageProgress:
    """How far a stage has run. The field names are stored."""

    steps: int = 0
    epochs: float = 0.0  # the crop count, divided by the training image count
    seconds: float = 0.0
    best_db: float | None = None  # the validation score of the best weights
    best_loss: float | None = None  # their validation loss, if that selects them
    done: bool = False
    config: dict[str, Any] = field(default_factory=dict)  # of its system


class RunDirectory:
    """The files of one training configuration, which one command at a time may use.

    Args:
        path: The output directory.
        config: The run's configuration.
        system_configs: The system's configuration by stage name. A resumed run keeps its own.
    """

    def __init__(
        self, path: Path, config: TrainingConfig, system_configs: dict[str, dict[str, Any]]
    ) -> None:
        self.path = path
        self.config = config
        self.state_path = path / STATE_FILENAME
        self.history_path = path / "history.csv"
        self.progress = {name: StageProgress(config=v) for name, v in system_configs.items()}
        self.history: list[Row] = []
        self.resume_tensors: dict[str, Tensor] = {}  # of the interrupted stage

    def get_weights_path(self, stage_name: str) -> Path:
        """Return the path of the best weights of the stage `stage_name`."""
        return self.path / f"{stage_name}.safetensors"

    def list_saved_weights(self) -> list[Path]:
        """Return the weights files that exist, in stage order."""
        return [path for path in map(self.get_weights_path, self.progress) if path.exists()]

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Exclude other commands. The operating system releases the lock if the process dies."""
        lock = FileLock(self.path / ".lock", blocking=False)
        try:
            lock.acquire()
        except Timeout as error:
            raise InvalidInput(f"another command is training in {str(self.path)!r}") from error
        except OSError as error:
            raise HanaError(f"cannot write in {str(self.path)!r}: {error.strerror}") from error
        try:
            yield
        finally:
            lock.release()

    def load_state(self) -> None:
        """Load the stored run, if any. Reject another run, or files that would be overwritten."""
        if not self.state_path.exists():
            for path in (*self.list_saved_weights(), self.history_path):
                if path.exists():
                    raise InvalidInput(
                        f"{str(path)!r} already exists and would be overwritten; "
                        "choose another output directory"
                    )
            return
        self.resume_tensors, stored = read_tensors(self.state_path)
        if "history" not in stored:
            raise InvalidInput(
                f"{str(self.path)!r} holds a run of release 0.1.0, which cannot be resumed; "
                "pass its weights as --init, and choose another output directory"
            )
        expected = self.config.to_dict()
        plan = stored["plan"]
        if changed_keys := [key for key in expected | plan if plan.get(key) != expected.get(key)]:
            raise InvalidInput(
                f"{str(self.path)!r} holds a run that differs in {', '.join(changed_keys)}; "
                "repeat its arguments to resume it, or choose another output directory"
            )
        self.progress = {name: StageProgress(**v) for name, v in stored["progress"].items()}
        self.history = stored["history"]

    def save_state(self, tensors: dict[str, Tensor]) -> None:
        """Write resume.state and history.csv. A run does this before it saves any weights.

        Args:
            tensors: The current stage's weights and optimizer state; empty between stages.
        """
        metadata = self._build_metadata() | {"history": self.history}
        with write_transaction():
            write_tensors(self.state_path, tensors, metadata)
            if self.history:
                write_csv(self.history_path, self.history, compute_provenance_tag(STATE_FILENAME))

    def save_weights(
        self, stage: Stage, system: System, command: str, validation_db: float
    ) -> None:
        """Write a stage's checkpoint.

        Args:
            stage: The stage in training.
            system: Its system.
            command: The command line, which the checkpoint records.
            validation_db: The score of these weights.
        """
        metadata = {
            "command": command,
            "stage": stage.name,
            "validation_db": validation_db,
            "identity": self._compute_stage_digest(stage),
            **self._build_metadata(),
        }
        path = self.get_weights_path(stage.name)
        model_name = self.config.get_model_name(stage)
        save_checkpoint(path, system, model_name, self.config.dataset, metadata)

    def copy_stage(self, source: Path, stage: Stage, write_files: bool) -> bool:
        """Copy a stage from another run, if that run has completed the identical stage.

        Args:
            source: The other run's directory.
            stage: The stage to copy.
            write_files: False updates only `progress` and `history`, for ranks other than 0.

        Returns:
            Whether the stage was copied.
        """
        source_state = read_tensors(source / STATE_FILENAME)[1]
        if not source_state["progress"].get(stage.name, {}).get("done"):
            return False
        weights_path = self.get_weights_path(stage.name)
        tensors, metadata = read_tensors(source / weights_path.name)
        if metadata["training"]["identity"] != self._compute_stage_digest(stage):
            return False
        self.progress[stage.name] = StageProgress(**source_state["progress"][stage.name])
        self.history += [row for row in source_state["history"] if row["stage"] == stage.name]
        if write_files:
            with write_transaction():
                write_tensors(weights_path, tensors, metadata)
                self.save_state({})
        return True

    def _build_metadata(self) -> dict[str, Any]:
        progress = {name: asdict(value) for name, value in self.progress.items()}
        return {"plan": self.config.to_dict(), "progress": progress}

    def _compute_stage_digest(self, last_stage: Stage) -> str:
        """Hash what determines a stage's weights: its settings and those of earlier stages."""
        stages = self.config.stages[: self.config.stages.index(last_stage) + 1]
        settings = [
            self.config.isolate_stage(stage, self.progress[stage.name].config).to_dict()
            for stage in stages
        ]
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]
