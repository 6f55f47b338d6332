"""The configuration of the photo codec, which trades speed against quality."""

from dataclasses import dataclass

MAX_TABLES = 4096
"""More variance tables than this cannot be fitted from any realistic training set."""
MAX_COLOR_AXES = 25
"""The search has only this many candidate color transforms."""


@dataclass(frozen=True)
class PhotoConfig:
    """The configuration of the photo codec.

    The defaults must not change: they apply to the fields that a stored checkpoint omits.

    The shipped sizes are in `models.py`.
    """

    # The network. See restoration.py.
    width: int = 48  # the number of features per 4 x 4 patch
    depth: int = 3  # the number of blocks on those patches per stage; 0 disables the network
    # The variance tables. See variance_tables.py.
    tables: int = 256  # the number of variance tables per block shape
    fitting_rounds: int = 80
    # The transform. See block_partition.py and color_transform.py.
    shapes: str = "32x32 16x16 8x8"  # the block shapes, as HEIGHTxWIDTH
    colour_axes: int = 0  # the maximum number of color KLTs per image; 0 keeps the fixed axes
    chroma_cuts: bool = True  # include chroma in the block partition search, which is slower
    # The network's coarse branch, later stages and table embedding.
    coarse_width: int = 64  # the number of features per 8 x 8 patch
    coarse_depth: int = 0  # the number of blocks on those patches per stage
    # the number of stages; each gets the previous residual, weighted by uncertainty
    stages: int = 1
    embedding: int = 8  # the size of a variance table's learned embedding
    # Training. See synthetic_images.py.
    drawings: float = 0.0  # the fraction of training crops that are replaced by synthetic images

    def __post_init__(self) -> None:
        minimums = {"width": 1, "tables": 2, "fitting_rounds": 1, "coarse_width": 1, "stages": 1}
        minimums |= {"depth": 0, "colour_axes": 0, "coarse_depth": 0, "embedding": 0}
        for name, minimum in minimums.items():
            if not isinstance(value := getattr(self, name), int) or value < minimum:
                raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")
        if self.tables > MAX_TABLES:
            raise ValueError(f"tables must be at most {MAX_TABLES}, got {self.tables}")
        if self.colour_axes > MAX_COLOR_AXES:
            raise ValueError(
                f"colour_axes must be at most {MAX_COLOR_AXES}, got {self.colour_axes}"
            )
        if not 0 <= self.drawings <= 1:
            raise ValueError(f"drawings must be a fraction from 0 to 1, got {self.drawings!r}")
