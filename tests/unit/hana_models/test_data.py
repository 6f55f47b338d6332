"""Loading datasets from CIFAR-10, directories and tensors."""

import os
import pickle
import shutil

import numpy as np
import pytest
import torch

from hana.errors import InvalidInput
from hana_models.data.datasets import MAX_CACHE_BYTES, load_dataset
from hana_models.data.images import convert_to_float


def write_pickled_cifar10(cifar_directory, root, protocol):
    (root / "cifar-10-batches-py").mkdir()
    for path in cifar_directory.iterdir():
        records = np.fromfile(path, np.uint8).reshape(-1, 3073)
        batch = {b"data": records[:, 1:].copy(), b"labels": records[:, 0].tolist()}
        (root / "cifar-10-batches-py" / path.stem).write_bytes(pickle.dumps(batch, protocol))
    return root


@pytest.mark.parametrize("protocol", [3, 5])
def test_pickled_cifar10_matches_the_binary_form(cifar_directory, tmp_path, protocol):
    root = write_pickled_cifar10(cifar_directory, tmp_path, protocol)
    for split in ("train", "validation", "test"):
        assert load_dataset(root, split).digest == load_dataset(cifar_directory, split).digest


def test_cifar10_labels_follow_the_split_and_the_limit(cifar_directory, tmp_path):
    for path in cifar_directory.iterdir():
        records = np.fromfile(path, np.uint8).reshape(-1, 3073)
        records[:, 0] = records[:, 1] % 10
        records.tofile(tmp_path / path.name)
    (root := tmp_path.with_name(tmp_path.name + "-pickled")).mkdir()
    for source in (tmp_path, write_pickled_cifar10(tmp_path, root, 3)):
        for split in ("train", "validation", "test"):
            dataset = load_dataset(source, split, limit=7)
            assert dataset.labels.dtype == torch.int64
            assert dataset.labels.tolist() == [image[0, 0, 0] % 10 for image in dataset.images]


def test_directory_labels_index_the_top_level_subdirectories(photo_directory, tmp_path):
    for name in ("dog/a.png", "cat/nested/b.png", "cat/c.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(photo_directory / "c.png", tmp_path / name)
    assert load_dataset(tmp_path).labels.tolist() == [0, 0, 1]
    assert load_dataset(tmp_path, "validation").labels.tolist() == [1]
    shutil.copy(photo_directory / "c.png", tmp_path / "unlabeled.png")
    assert load_dataset(tmp_path).labels is None


def test_python_2_pickle_is_read(tmp_path):
    planes = (np.arange(3072) % 251).astype(np.uint8)
    (tmp_path / "test_batch").write_bytes(
        b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\n"
        b"K\x00\x85U\x01b\x87R(K\x01K\x01M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
        b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T\x00\x0c\x00\x00"
        + planes.tobytes()
        + b"tbu."
    )
    [image] = load_dataset(tmp_path).images
    assert np.array_equal(image.permute(2, 0, 1).ravel(), planes)


def test_pickle_code_is_not_executed(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "test_batch").write_bytes(pickle.dumps({b"data": Call()}))
    with pytest.raises(InvalidInput, match="not a CIFAR-10 batch"):
        load_dataset(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_file_store_respects_its_cache_limit(photo_directory, monkeypatch):
    cached = load_dataset(photo_directory)
    monkeypatch.setitem(MAX_CACHE_BYTES, "test", 170_000)  # the first image and the third
    lazy = load_dataset(photo_directory)
    pickled = pickle.dumps(lazy)
    assert 160_000 < len(pickled) < 175_000 and lazy.digest == cached.digest
    assert lazy.sizes == [(192, 256), (192, 256), (70, 90)]
    assert torch.equal(pickle.loads(pickled).images[1], cached.images[1])
    assert torch.equal(pickle.loads(pickled).images[-1], cached.images[2])


def test_file_store_drops_a_cache_of_under_half_the_images(photo_directory, monkeypatch):
    monkeypatch.setitem(MAX_CACHE_BYTES, "test", 150_000)
    lazy = load_dataset(photo_directory)
    assert len(pickle.dumps(lazy)) < 3000 and lazy.images[0].shape == (192, 256, 3)


def test_digest_depends_only_on_the_pixels_and_their_order(photo_directory):
    dataset = load_dataset(photo_directory, limit=2)
    pixels = torch.stack(dataset.images[:])
    for equivalent in (
        pixels,
        pixels.numpy(),
        convert_to_float(pixels),
        pixels.permute(0, 3, 1, 2),
    ):
        assert load_dataset(equivalent).digest == dataset.digest
    assert load_dataset(pixels.flip(0)).digest != dataset.digest


def test_truncated_file_is_reported_at_load_time(photo_directory, tmp_path):
    shutil.copytree(photo_directory, tmp_path / "p")
    (tmp_path / "p/c.png").write_bytes((photo_directory / "c.png").read_bytes()[:3000])
    with pytest.raises(InvalidInput, match=r"c\.png"):
        load_dataset(tmp_path / "p")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (torch.zeros(3, 8, 8), "shape"),
        (torch.zeros(0, 3, 8, 8), "shape"),
        (torch.zeros(1, 3, 0, 8), "empty"),
        (torch.zeros(1, 3, 8, 8, dtype=torch.int64), "int64"),
        (torch.full((1, 3, 8, 8), 255.0), r"\[0, 1\]"),
        (torch.full((1, 3, 8, 8), torch.nan), "NaN"),
        (None, "directory or a tensor"),
    ],
)
def test_load_dataset_rejects_invalid_sources(source, message):
    with pytest.raises(InvalidInput, match=message):
        load_dataset(source)
