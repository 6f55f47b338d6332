"""The photo codec's source coder: block transform, header, search and restoration."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import scipy.fft
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hana_channel.mimo import Channel
from hana_models.data.images import convert_to_float
from hana_models.phy.hybrid.variance_codebook import VARIANCE_CODEBOOK, VARIANCE_CODEBOOK_SIZE
from hana_models.registry import find_model
from hana_models.systems.plus.photo import source_coder
from hana_models.systems.plus.photo.block_partition import (
    ABSENT,
    SPLIT,
    PartitionTree,
)
from hana_models.systems.plus.photo.block_transform import BlockTransform, list_strip_indices
from hana_models.systems.plus.photo.coefficients import (
    ImageEstimate,
    SourceImages,
    compute_ac_coefficients,
)
from hana_models.systems.plus.photo.color_transform import (
    ColorTransform,
    ColorTransformSet,
)
from hana_models.systems.plus.photo.config import PhotoConfig
from hana_models.systems.plus.photo.deblocking import deblock_dc_
from hana_models.systems.plus.photo.header import SideInformation, count_dc_bands
from hana_models.systems.plus.photo.source_coder import FrameBudget, SourceCoder
from hana_models.systems.plus.photo.superblocks import add_means_
from hana_models.systems.plus.photo.surrogate_channel import (
    SurrogateFrame,
    build_training_example,
    reconstruct_example,
)
from hana_models.systems.plus.photo.variance_maps import PhotoVarianceMaps
from hana_models.systems.plus.recipes import PhotoRecipe
from hana_models.training.cuda_graphs import map_leaves
from simulated_device import clear_cached_constants

CPU = torch.device("cpu")
MODELS = ("hana-plus", "hana-plus-large")
SHAPES = [
    PhotoConfig().shapes,
    *(find_model(m).variants["photos"].sizes["compact"].shapes for m in MODELS),
]
seeds = st.integers(0, 2**32)


@pytest.fixture(scope="module", params=MODELS)
def system(request, codecs):
    return codecs[request.param].get_loaded_model("photos").scheme


@pytest.fixture(scope="module")
def coder(system):
    return system.coder


@pytest.fixture(scope="module")
def image(photo):
    return convert_to_float(torch.tensor(photo[None, 100:228, 200:392]))


def sample_partition_symbols(tree, table_count, rng, rows, columns):
    partition_symbols = np.full((rows * columns, tree.node_count), ABSENT, np.int16)
    partition_symbols[:, 0] = 0
    for shape in tree.shapes:
        for offset, node in enumerate(range(shape.node_slice.start, shape.node_slice.stop)):
            for superblock in np.flatnonzero(partition_symbols[:, node] != ABSENT):
                if shape.split_children and rng.random() < 0.6:
                    split = rng.integers(len(shape.split_children))
                    partition_symbols[superblock, node] = SPLIT - split
                    partition_symbols[superblock, shape.split_children[split][offset]] = 0
                else:
                    partition_symbols[superblock, node] = rng.integers(table_count)
    return partition_symbols.reshape(rows, columns, -1)


def covers_each_pixel_once(side_information):
    tree = side_information.tree
    is_block = side_information.partition_symbols >= 0
    coverage = np.zeros((*side_information.grid_shape, 3 * 32 * 32), int)
    for shape in tree.shapes:
        coverage[..., shape.index_values()] += is_block[..., shape.node_slice, None]
    return (coverage == 1).all()


def select_side_information(coder, source, capacity_bits, lagrange_multiplier):
    return coder.select_side_information(
        source, np.array([capacity_bits]), np.array([lagrange_multiplier])
    )[0][0]


def build_variance_maps(codebooks, side_information):
    """Return the variance index of every coefficient [B, n], and their histograms."""
    return expand_variance_maps(PhotoVarianceMaps(codebooks, side_information))


def expand_variance_maps(maps):
    orders = maps.select_largest(np.zeros(len(maps.histograms), int), maps.histograms[0].sum())
    variance_indices = np.empty(orders.shape, np.uint8)
    for row, order, counts in zip(variance_indices, orders.numpy(), maps.histograms, strict=True):
        row[order] = np.arange(VARIANCE_CODEBOOK_SIZE).repeat(counts)[::-1]
    return variance_indices, maps.histograms


def select_oracle_coefficients(variance_indices, coefficients, fraction=0.04):
    """Return the fields of an estimate: the exact `fraction` of coefficients with most variance."""
    order = torch.from_numpy(
        np.argsort(~variance_indices, kind="stable")[: int(fraction * len(variance_indices))]
    )
    error_variances = np.where(
        np.arange(VARIANCE_CODEBOOK_SIZE) >= variance_indices[order[-1]],
        1e-6 * VARIANCE_CODEBOOK,
        VARIANCE_CODEBOOK,
    )
    return order, coefficients[order], torch.zeros(len(order)), error_variances


def reconstruct_from_oracle(coder, image, fraction=0.04, header_capacity_bytes=math.inf):
    budget = FrameBudget(0.1 * image.numel(), 2, header_capacity_bytes)
    encoded = coder.encode_images(image, [budget], luma_only=True)
    [variance_indices], _ = build_variance_maps(coder.shape_codebooks, encoded.side_information)
    fields = select_oracle_coefficients(variance_indices, encoded.coefficients[0], fraction)
    estimate = ImageEstimate(encoded.side_information[0], *fields)
    return coder.reconstruct_images([estimate], *image.shape[2:])


def compute_psnr(a, b):
    return float(-10 * (a.clamp(0, 1) - b).square().mean().log10())


@settings(max_examples=20)
@given(st.sampled_from(SHAPES), st.integers(1, 3), seeds)
def test_block_transform_is_orthonormal_and_backward_is_inverse(shapes, rows, seed):
    rng = np.random.default_rng(seed)
    tree = PartitionTree(shapes)
    transform = BlockTransform.from_partition(
        tree, sample_partition_symbols(tree, 4, rng, rows, 2), CPU
    )
    superblocks = torch.from_numpy(rng.standard_normal((rows, 2, 32, 32, 3), np.float32))
    coefficients = transform.analyze_pixels(superblocks.requires_grad_())
    assert torch.allclose(coefficients.norm(), superblocks.norm(), rtol=1e-4)
    pixels = transform.synthesize_pixels(coefficients)
    assert torch.allclose(pixels.flatten(), superblocks.flatten(), atol=1e-4)
    (coefficients.square().sum() / 2).backward()
    assert torch.allclose(superblocks.grad, superblocks, atol=1e-4)


@settings(max_examples=10)
@given(st.sampled_from([*SHAPES, "32x32"]), seeds)
def test_coefficients_in_frame_order_are_each_blocks_dct(shapes, seed):
    rng = np.random.default_rng(seed)
    tree = PartitionTree(shapes)
    symbols = sample_partition_symbols(tree, 4, rng, 1, 3)
    superblocks = torch.from_numpy(rng.standard_normal((1, 3, 32, 32, 3), np.float32))
    coefficients = compute_ac_coefficients(tree, symbols, superblocks)
    coefficients = coefficients[..., list_strip_indices(tree.strip_width)].view_as(superblocks)
    for index, node in np.argwhere(symbols[0] >= 0):
        shape = tree.shapes[tree.shape_indices[node]]
        top = shape.top_offsets[tree.node_ranks[node]]
        left = shape.left_offsets[tree.node_ranks[node]]
        block = np.s_[0, index, top : top + shape.height, left : left + shape.width]
        expected = scipy.fft.dctn(superblocks[block].numpy(), axes=(0, 1), norm="ortho")
        assert np.allclose(coefficients[block], expected, atol=1e-4)


def test_search_selects_color_transform_per_region(coder):
    texture = 0.1 * torch.randn(64, 128, generator=torch.Generator().manual_seed(0))
    colors = torch.tensor([[1.0, -1, 0]] * 64 + [[0.2, 0.2, 1]] * 64).T
    source = SourceImages.from_images((0.5 + colors[:, None] * texture)[None])
    side_information = select_side_information(coder, source, 10000, 2)
    coefficients = source.apply_transforms([side_information]).float()
    energy = (
        coefficients[..., list_strip_indices(coder.tree.strip_width)].square().view(-1, 3).sum(0)
    )
    assert (
        len(side_information.color_transforms.rotations) == 2 and energy[0] > 0.999 * energy.sum()
    )
    color_transform = ColorTransform.from_transform_sets([side_information.color_transforms], CPU)
    assert torch.allclose(
        color_transform(color_transform(source.ac_residual), inverse=True),
        source.ac_residual,
        atol=0.03,
    )


@settings(max_examples=20)
@given(st.integers(1, 4), st.integers(1, 4), st.integers(1, 8), seeds)
def test_headers_round_trip(coder, rows, columns, rotation_count, seed):
    rng = np.random.default_rng(seed)
    color, band_variance_indices = (
        rng.integers(256, size=n, dtype="u1") for n in (3, count_dc_bands(rows, columns))
    )
    transform_set = ColorTransformSet(
        rng.integers(-127, 128, (rotation_count, 3), np.int8),
        rng.integers(rotation_count, size=(rows, columns)),
    )
    partition_symbols = sample_partition_symbols(
        coder.tree, coder.config.tables, rng, rows, columns
    )
    side_information = SideInformation(
        coder.tree, color, transform_set, band_variance_indices, partition_symbols
    )
    decoded = coder.decode_header(coder.encode_header(side_information), rows, columns)
    for name in ("mean_color", "band_variance_indices", "partition_symbols"):
        assert np.array_equal(getattr(decoded, name), getattr(side_information, name))
    assert np.array_equal(decoded.color_transforms.rotations, transform_set.rotations)
    assert np.array_equal(
        decoded.color_transforms.transform_indices, transform_set.transform_indices
    )


@given(st.binary(min_size=12, max_size=60))
def test_arbitrary_header_is_rejected_or_covers_image(coder, data):
    side_information = coder.decode_header(data, 2, 2)
    assert side_information is None or covers_each_pixel_once(side_information)


def test_variance_map_predicts_coefficient_energy(coder, image):
    encoded = coder.encode_images(image, [FrameBudget(0.1 * image.numel(), 2)])
    [side_information] = encoded.side_information
    [variance_indices], [counts] = build_variance_maps(coder.shape_codebooks, [side_information])
    assert covers_each_pixel_once(side_information)
    assert np.array_equal(counts, np.bincount(variance_indices, minlength=VARIANCE_CODEBOOK_SIZE))
    energy = encoded.coefficients[0].square().numpy()[np.argsort(~variance_indices)]
    assert energy[: len(energy) // 25].sum() > 0.97 * energy.sum()


def test_larger_lagrange_multiplier_shortens_header(coder, image):
    source = SourceImages.from_images(image)
    lengths = [
        len(coder.encode_header(select_side_information(coder, source, 7000, lagrange_multiplier)))
        for lagrange_multiplier in (1, 4, 30)
    ]
    minimal = len(coder.encode_header(coder.select_minimal_side_information(source)[0]))
    assert lengths[0] > lengths[1] > lengths[2] > minimal == coder.get_min_header_bytes(4, 6)


@pytest.mark.parametrize("size", [(128, 192), (45, 70), (1, 9)])
def test_reconstruction_from_all_coefficients_is_exact(coder, image, size):
    crop = image[:, :, : size[0], : size[1]]
    assert compute_psnr(reconstruct_from_oracle(coder, crop, fraction=1), crop) > 50


def test_network_improves_on_linear_estimate(coder, image):
    linear = SourceCoder(replace(coder.config, depth=0))
    linear.codebooks.load_state_dict(coder.codebooks.state_dict())
    assert (
        compute_psnr(reconstruct_from_oracle(coder, image), image)
        > compute_psnr(reconstruct_from_oracle(linear, image), image) + 0.4
    )


def test_chunked_search_matches_whole_image(coder, image, monkeypatch):
    budgets = [FrameBudget(7000, 2)]
    whole = coder.encode_images(image, budgets)
    monkeypatch.setattr("hana_models.systems.plus.photo.coefficients.CPU_CHUNK_SUPERBLOCKS", 10)
    chunked = coder.encode_images(image, budgets)
    assert chunked.headers == whole.headers
    assert torch.allclose(chunked.coefficients, whole.coefficients, atol=0.05)
    transformed = SourceImages.from_images(image).apply_transforms(chunked.side_information)
    assert torch.equal(transformed.flatten().float(), chunked.coefficients[0, : image.numel()])


def test_windowed_reconstruction_has_no_seams(coder, image, monkeypatch):
    untiled = reconstruct_from_oracle(coder, image)
    monkeypatch.setattr(source_coder, "WINDOW_SUPERBLOCKS", 3)
    assert (reconstruct_from_oracle(coder, image) - untiled).square().mean() < 0.01 * (
        untiled - image
    ).square().mean()


def test_batched_reconstruction_matches_individual_images(coder, image, monkeypatch):
    crops = torch.cat([image[:, :, :64, :96], image[:, :, 64:, 96:]])
    bits = 0.1 * crops[0].numel()

    def transmit(variance_map, coefficients):
        [variance_indices], _ = expand_variance_maps(variance_map)
        return select_oracle_coefficients(variance_indices, coefficients)

    frames = 2 * [SurrogateFrame(FrameBudget(bits, 2), transmit)]
    batched = reconstruct_example(coder, build_training_example(coder, crops, frames))
    monkeypatch.setattr(source_coder, "deblock_dc_", lambda padded_image, _: padded_image)
    individual = torch.cat([reconstruct_from_oracle(coder, crop) for crop in crops.split(1)])
    assert compute_psnr(individual, batched) > 55


def test_batch_with_different_budgets_matches_individual_images(coder, image):
    crops = torch.cat(image.unflatten(2, (2, -1)).unbind(2))
    crops = torch.cat([crops, crops.mean(1, keepdim=True).expand_as(crops), crops.flip(3)])
    budgets = [
        FrameBudget(5000, 1),
        FrameBudget(500, None),  # no header
        FrameBudget(20000, 0.5, header_capacity_bytes=60),  # needs a larger multiplier
        FrameBudget(1000, 8),
        FrameBudget(5000, 1, header_capacity_bytes=coder.get_min_header_bytes(2, 6)),
        FrameBudget(40000, 2),
    ]
    batched = coder.encode_images(crops, budgets)
    variance_indices, histograms = build_variance_maps(
        coder.shape_codebooks, batched.side_information
    )
    for index, budget in enumerate(budgets):
        individual = coder.encode_images(crops[index, None], [budget])
        assert individual.headers == [batched.headers[index]]
        assert len(individual.headers[0]) <= budget.header_capacity_bytes
        assert torch.allclose(individual.coefficients[0], batched.coefficients[index], atol=0.05)
        [expected_indices], [expected_histogram] = build_variance_maps(
            coder.shape_codebooks, individual.side_information
        )
        assert np.array_equal(variance_indices[index], expected_indices)
        assert np.array_equal(histograms[index], expected_histogram)


def test_gradients_reach_image_and_all_weights_of_two_stages(coder, image):
    two_stage_coder = SourceCoder(
        replace(coder.config, width=8, coarse_width=8, coarse_depth=1, stages=2)
    )
    two_stage_coder.codebooks.load_state_dict(coder.codebooks.state_dict())
    for parameter in two_stage_coder.restorer.parameters():
        torch.nn.init.normal_(parameter, 0, 0.05, torch.Generator().manual_seed(0))
    crop = image[:, :, :64, :64].clone().requires_grad_()
    # The mean color is transmitted in the header, so it has no gradient.
    expected_gradient = crop.detach() - crop.detach().mean((2, 3), keepdim=True)
    reconstruct_from_oracle(two_stage_coder, crop).backward(expected_gradient)
    assert all(
        parameter.grad.abs().sum() > 0 for parameter in two_stage_coder.restorer.parameters()
    )
    # The reconstruction is nearly exact, so its Jacobian is close to the identity.
    assert torch.cosine_similarity(crop.grad.flatten(), expected_gradient.flatten(), 0) > 0.95


def test_training_pass_stays_on_device(system, image):
    """On the meta device, any transfer to the host raises an error."""
    crops = image[:, :, :64, :64]
    layout = system.layout(64, 64, 16, 16, None, None)
    example = PhotoRecipe().build_example(system, crops, Channel.draw([0], 6, 0.05), layout)
    example = map_leaves(example, lambda x: x.to("meta") if isinstance(x, torch.Tensor) else x)
    clear_cached_constants()
    images = PhotoRecipe().forward_example(copy.deepcopy(system).to("meta"), example)[1].pictures
    assert images.is_meta and images.shape == crops.shape


def test_fitted_tables_outperform_default_table(photo, image):
    coder = SourceCoder(PhotoConfig(depth=0, tables=8, fitting_rounds=3, drawings=0.2))
    coder.fit_codebooks([torch.tensor(photo)])
    minimal = reconstruct_from_oracle(coder, image, header_capacity_bytes=0)
    assert (
        compute_psnr(reconstruct_from_oracle(coder, image), image)
        > compute_psnr(minimal, image) + 1
    )


def test_deblocking_removes_dc_errors_and_preserves_gradients_and_edges():
    padded_image = torch.linspace(-1, 1, 256)[:, None, None].repeat(1, 320, 3)
    padded_image[:, 160:] += 0.5  # an edge on a superblock boundary
    error_variances = np.array([0.02**2])
    errors = 0.02 * torch.randn(8, 10, 3, generator=torch.Generator().manual_seed(0))
    noisy = add_means_(padded_image.clone(), errors)
    assert (
        deblock_dc_(noisy[None], error_variances) - padded_image
    ).square().mean() < 0.3 * 0.02**2
    assert torch.allclose(
        deblock_dc_(padded_image.clone()[None], error_variances), padded_image, atol=1e-4
    )
