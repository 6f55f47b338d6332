"""QPSK over the channel service alone: python examples/own_transmitter.py [HOST:PORT]."""

import sys

import torch

from hana.settings import ChannelSettings
from hana_channel.mimo import combine, precode
from hana_channel.remote import open_channel

address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50052"
bits = torch.randint(2, (1, 16, 1000, 2), generator=torch.Generator().manual_seed(0))
symbols = torch.view_as_complex((1 - 2 * bits) * 0.5**0.5)  # unit power

with open_channel(address, ChannelSettings(snr_db=5, error_variance=0.01, seed=1)) as channel:
    y = channel.propagate(precode(symbols, channel.csi))

decided = torch.view_as_real(combine(y, channel.csi)) < 0
for stream, errors in enumerate((decided != bits).float().mean((0, 2, 3))):
    print(f"stream {stream}: bit error rate {errors:.4f}")
