"""What another image's H_est costs `hana`, with the precoder unchanged."""

import torch
from scipy import stats

import hana_models
from common import parse_arguments
from hana_channel.mimo import Channel
from hana_models.data.datasets import load_dataset
from hana_models.data.images import convert_to_float

SNR_DB = 12
ERROR_VARIANCE = 0.01
IMAGE_COUNT = 2000


@torch.inference_mode()
def main() -> None:
    args = parse_arguments(__doc__, "cifar10")
    images = convert_to_float(torch.stack(load_dataset(args.cifar10, "test").images[:IMAGE_COUNT]))
    system = hana_models.load("hana").get_loaded_model("cifar10").scheme
    channel = Channel.draw(range(IMAGE_COUNT), SNR_DB, ERROR_VARIANCE)
    layout = system.layout(32, 32, 16, 16, None, None)
    scores = []
    for csi in (channel.csi, channel.csi[torch.arange(IMAGE_COUNT).roll(1)]):
        z_hat = channel.carry(system.encode(images, csi, layout))
        received = system.decode(z_hat, csi, layout).pictures.clamp(0, 1)
        scores.append(-10 * (received - images).square().mean((1, 2, 3)).log10())
    own, other = (score.numpy() for score in scores)
    low, high = stats.ttest_rel(own, other).confidence_interval()
    print(f"its own {own.mean():.3f} dB, another's {other.mean():.3f} dB")
    print(f"the cost: {(own - other).mean():.3f} dB, 95% interval {low:.3f} to {high:.3f}")


if __name__ == "__main__":
    main()
