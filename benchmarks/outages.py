"""How often a Kodak-sized frame on the reference grid loses its header, or has no room for one."""

from collections import Counter
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from tqdm import trange

import hana_models
from common import REFERENCE_GRID, parse_arguments
from hana.settings import Fading
from hana_channel.mimo import Channel
from hana_models.phy.hybrid.reception import receive_hybrid_frames
from hana_models.systems.plus.photo.system import Photo

FRAME_COUNT = 1500
HEIGHT = 512
WIDTH = 768
HEADER_BYTES = 600
"""A usual header. Its content does not matter, as it is scrambled."""
FADINGS = (Fading(), Fading(tx_correlation=0.9, rx_correlation=0.9), Fading(4, 4), Fading(1, 1))


def classify_header(system: Photo, seed: int, pilots: int | None, fading: Fading) -> str:
    """Return the outcome of one header over a drawn channel: 'read', 'lost' or 'no room'."""
    channel = Channel.draw([seed], *REFERENCE_GRID[seed % len(REFERENCE_GRID)], fading)
    layout = system.layout(HEIGHT, WIDTH, fading.n_tx, fading.n_rx, None, pilots)
    frames = system.plan_frames(channel.csi, layout)
    if (header_codec := frames.allocations[0].header_codec) is None:
        return "no room"
    payload = np.random.default_rng(seed).bytes(
        min(HEADER_BYTES, header_codec.payload_capacity_bytes)
    )
    known_symbols = torch.from_numpy(frames.build_known_symbols([payload])).to(torch.complex64)
    blocks = F.pad(known_symbols, (0, frames.blocks.max_length - known_symbols.shape[-1]))
    z_hat = channel.carry(frames.blocks.join_blocks(blocks))
    return "read" if receive_hybrid_frames(frames, z_hat).payloads == [payload] else "lost"


def main() -> None:
    parse_arguments(__doc__)
    system = hana_models.load("hana-plus").get_loaded_model("photos").scheme
    assert isinstance(system, Photo)
    for fading, pilots in product(FADINGS, (None, 0)):
        outcomes = Counter(
            classify_header(system, seed, pilots, fading)
            for seed in trange(FRAME_COUNT, disable=None)
        )
        count = "auto" if pilots is None else pilots
        print(
            f"{fading.format_label()}, pilots {count}: of {FRAME_COUNT} frames, "
            f"{outcomes['no room']} had no room for a header, and {outcomes['lost']} lost theirs"
        )


if __name__ == "__main__":
    main()
