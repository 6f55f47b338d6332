"""Measured channel matrices: file formats, axes and normalisation."""

import re

import h5py
import numpy as np
import pytest
import scipy.io

from channel_helpers import parse_channel_flags
from hana.cli.link_flags import (
    parse_channel_args,
)
from hana.errors import InvalidInput
from hana.settings import Fading
from hana_channel.fading import draw_fading

H = np.random.default_rng(0).normal(size=(5, 3, 4, 2)) @ [1, 1j]
H /= np.sqrt(np.mean(abs(H) ** 2, axis=(1, 2), keepdims=True))


def test_matrices_affect_equality_and_are_immutable():
    source = H.copy()
    first, same, other = (Fading(4, 3, matrices=item) for item in (source, H, H[::-1]))
    assert len({first, same, other, Fading(4, 3)}) == 3
    assert repr(first) != repr(other) and first.to_dict() != other.to_dict()
    source[:] = 0
    assert np.allclose(first.matrices, H) and not first.matrices.flags.writeable


def save_arrays(path, **arrays):
    if path.name == "v73.mat":
        with h5py.File(path, "w", userblock_size=512) as file:
            for name, array in arrays.items():
                pairs = np.rec.fromarrays([array.real.T, array.imag.T], names="real,imag")
                file[name] = pairs if np.iscomplexobj(array) else array.T
    elif path.suffix == ".npy":
        np.save(path, *arrays.values())
    else:
        scipy.io.savemat(path, arrays) if path.suffix == ".mat" else np.savez(path, **arrays)
    return path


@pytest.mark.parametrize(
    ("name", "stored", "expected"),
    [
        ("h.npz", H, H),
        ("v5.mat", H.transpose(1, 2, 0), H),
        ("v73.mat", H.transpose(1, 2, 0), H),
        ("v73.mat", H[0], H[:1]),
        ("v5.mat", H[:, :1].transpose(1, 2, 0), H[:, :1]),
        ("sionna.npy", H.reshape(5, 1, 3, 1, 4, 1, 1), H),
        ("sionna.npy", H[0].reshape(1, 1, 3, 1, 4, 1, 1), H[:1]),
        ("sionna.npy", H[..., 0].reshape(5, 1, 3, 1, 1, 1, 1), H[..., :1]),
        ("deepmimo.npy", H[:, :1, :, None], H[:, :1]),
    ],
)
def test_each_file_format_is_read(tmp_path, name, stored, expected):
    other_arrays = {} if name.endswith("npy") else {"carrier": np.ones((1, 1))}
    matrices = Fading.measured(
        save_arrays(tmp_path / name, h=1e-30 * stored, **other_arrays)
    ).matrices
    assert matrices.shape == expected.shape
    powers = np.mean(abs(expected) ** 2, axis=(1, 2), keepdims=True)
    assert np.allclose(matrices, expected / np.sqrt(powers))


@pytest.mark.parametrize(
    ("name", "arrays", "flag", "value"),
    [
        ("h.npy", {"h": np.stack([H.real, H.imag], -1)}, "axes", "count,rx,tx,re-im"),
        ("h.npy", {"h": np.stack([H, H], -1)}, "axes", "count,rx,tx,count"),
        ("h.npy", {"h": np.tile(H.transpose(1, 2, 0), 20)}, "axes", "rx,tx,count"),
        ("h.npz", {"up": H.mT, "down": H}, "variable", "down"),
        ("v5.mat", {"up": H.T, "down": H.transpose(1, 2, 0)}, "variable", "down"),
        ("v73.mat", {"up": H.T, "down": H.transpose(1, 2, 0)}, "variable", "down"),
    ],
)
def test_ambiguous_file_error_names_the_resolving_flag(tmp_path, name, arrays, flag, value):
    flags = f"--matrices {save_arrays(tmp_path / name, **arrays)}"
    with pytest.raises(InvalidInput, match=f"--matrices-{flag}"):
        parse_channel_args(parse_channel_flags(flags))
    fading = parse_channel_args(parse_channel_flags(f"{flags} --matrices-{flag} {value}")).fading
    assert np.allclose(fading.matrices[0], H[0])


@pytest.mark.parametrize(
    ("name", "shape", "axes", "expected_shape"),
    [
        ("deepmimo.npy", (6, 1, 8, 32), "count,rx,tx,count", (192, 1, 8)),
        ("deepmimo.npy", (1, 4, 8, 32), "count,rx,tx,count", (32, 4, 8)),
        ("sionna.npy", (1, 1, 4, 1, 8, 23, 1), "count,count,rx,count,tx,path,count", (1, 4, 8)),
        ("sionna-rt.npy", (1, 4, 1, 8, 23, 1), "count,rx,count,tx,path,count", (1, 4, 8)),
        ("quadriga.mat", (4, 8, 6, 5), "rx,tx,count,count", (30, 4, 8)),
        ("quadriga.mat", (1, 8, 6, 5), "rx,tx,count,count", (30, 1, 8)),
    ],
)
def test_extra_axes_are_rejected_with_a_suggestion(
    tmp_path, capsys, name, shape, axes, expected_shape
):
    path = save_arrays(tmp_path / name, h=np.full(shape, 1j))
    count, n_rx, n_tx = expected_shape
    description_pattern = (
        rf"{axes} \({count} matri\w+ of {n_tx} transmit and {n_rx} receive antennas"
    )
    with pytest.raises(InvalidInput, match=f"ambiguous.*{description_pattern}"):
        Fading.measured(path)
    with pytest.raises(InvalidInput, match=f"need {len(shape)} names"):
        Fading.measured(path, axes="count,rx,tx")
    fading = parse_channel_args(
        parse_channel_flags(f"--matrices {path} --matrices-axes {axes}")
    ).fading
    assert fading.matrices.shape == expected_shape
    assert re.search(description_pattern, capsys.readouterr().err)


def test_a_path_axis_is_summed(tmp_path):
    path = save_arrays(tmp_path / "h.npy", h=np.stack([H + H[::-1], -H[::-1]], 1))
    assert np.allclose(Fading.measured(path, axes="count,path,rx,tx").matrices, H)


def test_matrices_are_normalised_and_zero_matrices_are_skipped(tmp_path, capsys, caplog):
    gains = np.array([0, 1e-3, 1e-6, 0, 1e-4])[:, None, None]
    path = save_arrays(tmp_path / "h.npz", downlink=gains * H)
    nonzero = [1, 2, 4]
    fading = Fading.measured(path)
    assert np.allclose(fading.matrices, H[nonzero])
    assert parse_channel_args(parse_channel_flags(f"--matrices {path}")).fading == fading
    for message in (capsys.readouterr().err, caplog.text):
        assert "'downlink' in" in message and "skipped 2 that are all zero" in message

    with_path_loss = parse_channel_args(
        parse_channel_flags(f"--matrices {path} --keep-path-loss")
    ).fading
    assert with_path_loss == Fading.measured(path, keep_path_loss=True)
    expected = (gains * H)[nonzero] / np.sqrt(np.mean(gains[nonzero] ** 2))
    assert np.allclose(with_path_loss.matrices, expected)


def test_an_estimate_keeps_every_block_and_its_relative_gain(tmp_path):
    blocks = np.array([0, 1, 2, 0, 0])[:, None, None] * H
    args = parse_channel_flags(f"--matrices {save_arrays(tmp_path / 'h.npy', h=blocks)}")
    args.estimate = args.matrices
    assert np.allclose(parse_channel_args(args).fading.matrices, blocks)


def test_real_and_imaginary_parts_are_not_read_as_antennas(tmp_path):
    path = save_arrays(tmp_path / "h.npy", h=np.ones((16, 16, 2)))
    with pytest.raises(InvalidInput, match="rx,tx,re-im"):
        Fading.measured(path)
    assert Fading.measured(path, axes="rx,tx,re-im").matrices.shape == (1, 16, 16)
    with pytest.raises(InvalidInput, match="3 names"):
        Fading.measured(path, axes="rx,rx,count")


@pytest.mark.parametrize("name", ["h.npy", "h.npz", "v5.mat", "v73.mat"])
def test_missing_and_corrupt_files_are_rejected(tmp_path, name):
    path = tmp_path / name
    with pytest.raises(InvalidInput, match="cannot read"):
        Fading.measured(path)
    file_bytes = save_arrays(path, h=H).read_bytes()
    for corrupt_bytes in (b"", b"not matrices" * 50, file_bytes[: len(file_bytes) // 2]):
        path.write_bytes(corrupt_bytes)
        with pytest.raises(InvalidInput, match=name):
            Fading.measured(path)


def test_measured_matrices_keep_path_loss_and_are_indexed_by_seed(tmp_path):
    matrices = 1e-5 * np.arange(1, 25).reshape(3, 4, 2) * (1 + 1j)
    np.save(tmp_path / "h.npy", matrices)
    fading = Fading.measured(tmp_path / "h.npy", keep_path_loss=True)
    assert (fading.n_tx, fading.n_rx) == (2, 4)
    expected = matrices / np.sqrt(np.mean(abs(matrices) ** 2))
    assert np.allclose(draw_fading(fading, [0, 4, 2]), expected)


@pytest.mark.parametrize(
    "stored",
    [
        np.zeros((2, 2)),
        np.full((2, 2), np.nan),
        np.ones(4),
        np.ones((1, 2, 2, 2)),
        np.ones((65, 2)),
        np.array([["a"]]),
        np.array([{}]),
    ],
)
def test_invalid_matrices_are_rejected(tmp_path, stored):
    np.save(tmp_path / "h.npy", stored)
    with pytest.raises(InvalidInput):
        Fading.measured(tmp_path / "h.npy")
