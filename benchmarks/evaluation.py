"""Evaluation against its bare forward passes, and each system's training step on the CPU."""

import time
from collections.abc import Sequence

import torch

import hana_models
from common import REFERENCE_GRID, measure_seconds, parse_arguments, run_command
from hana_channel.mimo import Channel
from hana_models.data.datasets import load_dataset
from hana_models.data.images import convert_to_float
from hana_models.inference import iterate_batches
from hana_models.registry import find_model
from hana_models.systems.paper.models import MODELS
from hana_models.training.batches import TrainingBatchDataset
from hana_models.training.config import ChannelDistribution
from hana_models.training.cuda_graphs import TrainStep
from hana_models.training.losses import TrainingLoss
from hana_models.training.optimizer import StageOptimizer
from hana_models.training.soap import REFRESH_INTERVAL_STEPS


def main() -> None:
    args = parse_arguments(__doc__, "cifar10")
    device = torch.device(args.device)
    images = load_dataset(args.cifar10, "test").images
    system = hana_models.load("hana-plus", device).get_loaded_model("cifar10").scheme
    layout = system.layout(32, 32, 16, 16, None, None)
    forward_seconds = 0.0
    with torch.inference_mode():
        for indices, pixels in iterate_batches(images, device):
            x = convert_to_float(pixels).to(args.device)
            channel = Channel.draw(indices, 6, 0.05)
            csi = channel.csi.to(args.device)
            start_time = time.perf_counter()
            system.decode(system.encode(x, csi, layout), csi, layout).pictures.cpu()
            forward_seconds += (time.perf_counter() - start_time) * len(
                REFERENCE_GRID
            )  # all points cost alike
    flags = ("--threads", args.threads, "--device", args.device, "-o", "out/cifar10.json")
    total_seconds = measure_seconds(
        lambda: run_command("hana-models", "eval", "--data", args.cifar10, *flags)
    )
    print(
        f"hana-models eval, full grid: {total_seconds:.0f} s, "
        f"{total_seconds / forward_seconds:.2f} x its bare forward passes"
    )
    for name in ("hana-plus", *MODELS):
        for dataset in find_model(name).variants:
            rate = measure_training_rate(name, dataset, images)
            print(f"training {name} on {dataset}: {rate:.0f} crops a second", flush=True)


def measure_training_rate(name: str, dataset: str, images: Sequence[torch.Tensor]) -> float:
    """With the `compact` preset, over one round of the optimizer's bases."""
    variant = find_model(name).variants[dataset]
    system = variant.build_from_preset("compact")
    recipe = variant.recipe
    preset = recipe.get_preset("compact", dataset)
    batches = TrainingBatchDataset(system, recipe, images, preset, ChannelDistribution())
    optimizer = StageOptimizer(system, recipe, preset)
    train_step = TrainStep(TrainingLoss(system, recipe, preset), optimizer, system.device)

    def run_steps(first_step: int, step_count: int) -> None:
        for step in range(first_step, first_step + step_count):
            optimizer.prepare_step(step, 0, 1)
            train_step(batches[step])

    optimizer.load_state(optimizer.get_state(), 20)  # past the early refreshes
    run_steps(20, 3)
    elapsed_s = measure_seconds(lambda: run_steps(23, REFRESH_INTERVAL_STEPS))
    return preset.batch_size * REFRESH_INTERVAL_STEPS / elapsed_s


if __name__ == "__main__":
    main()
