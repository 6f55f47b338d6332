"""What each part of hana-plus is worth, on validation images and the reference grid.

Parts are switched off in the shipped weights, with no retraining.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from statistics import fmean
from unittest.mock import patch

import torch

import hana_models
from common import parse_arguments
from hana_models.data.datasets import load_dataset
from hana_models.phy.hybrid import sk_mapping
from hana_models.systems.plus.photo import system as photo
from hana_models.systems.plus.thumbnail.system import ResidualNetwork

THUMBNAIL_COUNT = 128
PHOTO_HEIGHT = 384
PHOTO_WIDTH = 512


def main() -> None:
    args = parse_arguments(__doc__, "photos", "cifar10")
    codec = hana_models.load("hana-plus", args.device)
    thumbnails = torch.stack(load_dataset(args.cifar10, "validation").images[:THUMBNAIL_COUNT])
    crops = [p[:PHOTO_HEIGHT, :PHOTO_WIDTH] for p in load_dataset(args.photos, "validation").images]
    photos = torch.stack([p for p in crops if p.shape[:2] == (PHOTO_HEIGHT, PHOTO_WIDTH)][::2])

    def print_score(
        label: str,
        images: torch.Tensor,
        override: AbstractContextManager[object] | None = None,
        **settings: float,
    ) -> None:
        with override or nullcontext():
            rows = hana_models.evaluate([codec], images, metrics=(), **settings)
        psnr_db, outages = (fmean(row[key] for row in rows) for key in ("psnr_db", "outage_rate"))
        kind = f"{len(images)} {'thumbnails' if images is thumbnails else 'photographs'}"
        print(f"{kind:16} {label:28} {psnr_db:.2f} dB, {outages:.1%} outages", flush=True)

    for images in (thumbnails, photos):
        print_score("as shipped", images)
        print_score("σe² unknown: assumes 0.055", images, assumed_sigma_e2=0.055)
        print_score("σe² wrong: assumes 0", images, assumed_sigma_e2=0)
    print_score(
        "no networks", thumbnails, patch.object(ResidualNetwork, "forward", lambda _, x, __: (x, x))
    )
    restorer = codec.get_loaded_model("photos").scheme.restorer
    zeroed = {name: torch.zeros_like(item.data) for name, item in restorer.named_parameters()}
    trained = {name: item.clone() for name, item in restorer.state_dict().items()}
    restorer.load_state_dict(trained | zeroed)
    print_score("no network", photos)
    restorer.load_state_dict(trained)
    disabled_mappings = tuple(
        replace(item, recovered_fraction=0) for item in sk_mapping.SK_MAPPINGS
    )
    print_score(
        "one coefficient a real symbol",
        photos,
        patch.object(sk_mapping, "SK_MAPPINGS", disabled_mappings),
    )
    print_score("no header", photos, patch.object(photo, "MIN_HEADER_BITS_PER_SUPERBLOCK", 10**6))
    print_score("no pilots", photos, pilots=0)


if __name__ == "__main__":
    main()
