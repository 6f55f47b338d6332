"""The paper's systems: their sizes, initialization and rates."""

from dataclasses import replace

import pytest
import torch

from hana_channel.mimo import Channel
from hana_models.data.images import convert_to_float
from hana_models.registry import find_model
from helpers import transmit_in_process

PAPER_PARAMETER_MILLIONS = {
    ("deepjscc", "cifar10"): 0.14,
    ("deepjscc-v", "cifar10"): 12.8,
    ("deepjscc-mimo", "cifar10"): 13.0,
    ("swinjscc", "cifar10"): 13.7,
    ("swinjscc", "photos"): 28.2,
    ("swinjscc-no-sa", "cifar10"): 7.4,
    ("swinjscc-no-sa", "photos"): 18.3,
    ("hana", "cifar10"): 24.6,
}


def build_system(name, dataset, preset):
    torch.manual_seed(0)
    return find_model(name).variants[dataset].build_from_preset(preset)


@pytest.mark.precision
@pytest.mark.parametrize(("name", "dataset"), [*PAPER_PARAMETER_MILLIONS, ("hana", "photos")])
def test_paper_preset_matches_parameter_count_and_trains(name, dataset, photo):
    system = build_system(name, dataset, "paper")
    if expected := PAPER_PARAMETER_MILLIONS.get((name, dataset)):
        assert sum(p.numel() for p in system.parameters()) / 1e6 == pytest.approx(expected, rel=0.1)
    size = system.tile
    channel = Channel.draw([0], 9, 0.01)
    x = convert_to_float(torch.tensor(photo[None, 90 : 90 + size, 200 : 200 + size]))
    optimizer = torch.optim.Adam(system.parameters(), 5e-5, fused=True)
    losses = []
    layout = system.layout(size, size, 16, 16, None, None)

    def compute_loss():
        return (system(x, channel, layout)[1].pictures - x).abs().mean()

    for _ in range(3):
        loss = compute_loss()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    with torch.no_grad():
        assert compute_loss() < losses[0]


def test_hana_no_distill_has_same_architecture_as_hana():
    for dataset, variant in find_model("hana").variants.items():
        undistilled = find_model("hana-no-distill").variants[dataset]
        assert replace(undistilled, recipe=variant.recipe) == variant


@pytest.mark.precision
@pytest.mark.parametrize(("dataset", "size"), [("cifar10", 32), ("photos", 128)])
def test_transferred_hana_matches_source_swinjscc(codecs, photo, dataset, size):
    swin = codecs["swinjscc"].get_loaded_model(dataset).scheme
    variant = find_model("hana").variants[dataset]
    hana = variant.build_from_preset("compact", vars(swin.config), seed=0)
    variant.recipe.transfer_weights(hana, swin)
    x = convert_to_float(torch.tensor(photo[None, :size, 200 : 200 + size]))
    layout = swin.layout(size, size, 16, 16, None, None)
    hana_images, swin_images = (
        system(x, Channel.draw([0], 10, 0.01), layout)[1].pictures for system in (hana, swin)
    )
    assert (hana_images - swin_images).abs().mean() < 0.004


@pytest.mark.precision
def test_deepjscc_v_psnr_increases_with_ratio(codecs, photo):
    """Average over the image's 247 tiles, so that the result does not depend on one crop."""
    low, default, high = (
        transmit_in_process(codecs, photo, model="deepjscc-v", ratio=r)[1]
        for r in (1 / 48, 1 / 12, 1 / 4)
    )
    assert default > low + 1 and high > default + 0.3
