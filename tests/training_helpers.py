"""Helpers of the training tests."""

import torch

from hana_models.checkpoint import read_tensors
from hana_models.cli import main
from hana_models.data.datasets import load_dataset
from hana_models.registry import find_model
from hana_models.training.batches import TrainingBatchDataset


def run_training(model, data, output_directory, *flags, steps=20, device="cpu"):
    """Run `hana-models train` in this process with the tiny preset, and return its exit status."""
    budget = ("--steps", steps) if steps else ()
    arguments = ["train", model, "--preset", "tiny", "--data", data, "--out", output_directory]
    return main([str(argument) for argument in (*arguments, *budget, *flags, "--device", device)])


def read_weights(path):
    return read_tensors(path)[0]


def read_progress(run_directory):
    return read_tensors(run_directory / "resume.state")[1]["progress"]


def are_tensors_equal(actual, expected, prefix=""):
    keys = [key for key in expected if key.startswith(prefix)]
    assert keys, f"no tensor's name starts with {prefix!r}"
    return all(torch.equal(actual[key], expected[key]) for key in keys)


def build_dataset(model, data, preset, distribution, **options):
    variant = find_model(model).variants["cifar10"]
    images = load_dataset(data, "train").images
    system = variant.build_from_preset("tiny", seed=0)
    return TrainingBatchDataset(system, variant.recipe, images, preset, distribution, **options)


def interrupt_training(patch, at_step):
    """Checkpoint after every step, and raise KeyboardInterrupt at the step `at_step`."""
    get_batch = TrainingBatchDataset.__getitem__

    def get_batch_or_interrupt(self, step):
        if step == at_step:
            raise KeyboardInterrupt
        return get_batch(self, step)

    patch.setattr("hana_models.training.trainer.MAX_CHECKPOINT_INTERVAL_S", 0)
    patch.setattr(TrainingBatchDataset, "__getitem__", get_batch_or_interrupt)
