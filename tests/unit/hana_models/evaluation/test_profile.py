"""Parameter and operation counts of a transmitter and a receiver."""

import json

import torch

from hana.settings import ChannelSettings
from hana_models.cli import main
from hana_models.codec import Codec
from hana_models.evaluation.profile import profile_endpoints
from hana_models.nn.conversions import to_reals, to_symbols
from hana_models.scheme import Decoded, Layout
from hana_models.system import System


class Linear(System):
    def __init__(self):
        super().__init__(ChannelSettings())
        self.up = torch.nn.Linear(48, 32, bias=False)
        self.down = torch.nn.Linear(32, 48)

    def layout(self, height, width, n_tx, n_rx, ratio, pilots):
        return Layout(height, width, 1, 0)

    def encode(self, pictures, csi, layout):
        return to_symbols(self.up(pictures.flatten(1)).tanh() / 2, 16)

    def decode(self, z_hat, csi, layout):
        return Decoded(self.down(to_reals(z_hat).flatten(1)).view(-1, 3, 4, 4))


def test_profile_counts_each_endpoint():
    codec = Codec.from_scheme(Linear())
    pixels = torch.zeros(1, 4, 4, 3, dtype=torch.uint8)
    endpoints = profile_endpoints(codec, codec.plan(4, 4), ChannelSettings(), pixels, 1)
    assert [endpoint["parameters"] for endpoint in endpoints] == [48 * 32, 48 * 32 + 48]
    assert [endpoint["multiply_adds"] for endpoint in endpoints] == [48 * 32 + 16 * 16] * 2


def test_profile_command_covers_all_shipped_parameters(codecs, capsys):
    assert main(["profile", "hana", "--size", "32x32", "--repeats", "1", "--json"]) == 0
    endpoints = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    total = codecs["hana"].get_loaded_model("cifar10").parameter_count
    assert total <= sum(endpoint["parameters"] for endpoint in endpoints) < 1.05 * total
    assert all(
        endpoint["multiply_adds"] > endpoint["parameters"] and endpoint["ms"] > 0
        for endpoint in endpoints
    )
