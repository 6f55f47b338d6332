import numpy as np
import pytest
import torch
from hypothesis import settings

from hana.runtime import PRECISION_VARIABLE
from hana_client import Client
from hana_imaging.read import read_picture
from hana_imaging.write import write_image
from hana_models.devices import get_network_dtype
from hana_models.model_loader import load_all_codecs
from helpers import SAMPLE, LinkUnderTest

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def photo():
    return read_picture(SAMPLE)


@pytest.fixture(scope="session")
def codecs():
    """Every model that can send, by name. Its weights are shared, so leave them as they are."""
    return load_all_codecs()


@pytest.fixture(scope="session")
def link(tmp_path_factory):
    """Three real processes, for tests that leave them as they were."""
    with LinkUnderTest(tmp_path_factory.mktemp("link")) as running:
        running.start()
        yield running


@pytest.fixture
def client(link):
    with Client(link.get_address()) as connected:
        yield connected


@pytest.fixture(scope="session")
def cifar_directory(tmp_path_factory, photo):
    """Crops of the sample, in CIFAR-10's binary layout."""
    directory, rng = tmp_path_factory.mktemp("cifar"), np.random.default_rng(0)
    for name in ("test_batch", *(f"data_batch_{i}" for i in range(1, 6))):
        corners = rng.integers(0, 330, (20, 2))
        planes = [
            photo[y : y + 64 : 2, x : x + 64 : 2].transpose(2, 0, 1).ravel() for y, x in corners
        ]
        np.insert(np.stack(planes), 0, 7, 1).tofile(directory / f"{name}.bin")
    return directory


@pytest.fixture(scope="session")
def photo_directory(tmp_path_factory, photo):
    directory = tmp_path_factory.mktemp("photos")
    write_image(directory / "a.png", photo[:192, :256])
    write_image(directory / "b.png", photo[200:392, 300:556])
    write_image(directory / "c.png", photo[100:170, 200:290])
    return directory


@pytest.fixture
def generator():
    return np.random.default_rng(0)


@pytest.fixture
def draw_symbols(generator):
    """A function that draws complex Gaussian values of unit power, complex64 [rows, columns]."""

    def draw_gaussian(row_count, column_count):
        reals = generator.standard_normal((row_count, 2 * column_count), np.float32)
        return (reals * 0.5**0.5).view(np.complex64)

    return draw_gaussian


@pytest.fixture
def float32_precision(monkeypatch):
    monkeypatch.setenv(PRECISION_VARIABLE, "float32")
    get_network_dtype.cache_clear()
    yield
    get_network_dtype.cache_clear()
