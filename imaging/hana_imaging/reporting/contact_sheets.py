"""Contact sheets: grids of captioned images."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from hana_imaging.read import Pixels

PREVIEW_SIZE = 320
"""A preview's longer side in pixels, which is the width that a caption needs."""
GAP_PIXELS = 6
FONT_SIZE = 13
"""The font size at `PREVIEW_SIZE`. It grows with wider images, to stay legible when scaled down."""
CaptionedImage = tuple[Image.Image, str]


def build_preview(pixels: Pixels) -> Image.Image:
    """Resize an image so that its longer side is `PREVIEW_SIZE`.

    Args:
        pixels: uint8 [H, W, 3]. A smaller image is enlarged by nearest-neighbour sampling.
    """
    image = Image.fromarray(pixels)
    scale = PREVIEW_SIZE / max(pixels.shape[:2])
    size = (max(1, round(scale * image.width)), max(1, round(scale * image.height)))
    method = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS
    return image.resize(size, method, reducing_gap=2)


def build_comparison(original: Pixels, received: Pixels, caption: str) -> Pixels:
    """Place two images side by side at full resolution, enlarging small ones by an integer factor.

    Args:
        original: The left image, uint8 [H, W, 3].
        received: The right image, of the same shape.
        caption: The caption of `received`.
    """
    scale = max(1, PREVIEW_SIZE // max(original.shape[:2]))
    left, right = (
        Image.fromarray(pixels.repeat(scale, 0).repeat(scale, 1) if scale > 1 else pixels)
        for pixels in (original, received)
    )
    return build_contact_sheet((left, "original"), [(right, caption)], 1, gap=0)


def build_contact_sheet(
    original: CaptionedImage, cells: list[CaptionedImage], column_count: int, gap: int = GAP_PIXELS
) -> Pixels:
    """Arrange captioned images of one size in a grid, with the original to its left.

    Args:
        original: The reference image and its caption.
        cells: The other images and their captions, in row-major order.
        column_count: The number of `cells` in a row.
        gap: The spacing in pixels.
    """
    width = max(PREVIEW_SIZE, original[0].width)
    height = original[0].height
    font_size = round(FONT_SIZE * (width / PREVIEW_SIZE) ** 0.7)
    font = ImageFont.load_default(font_size)
    captions = [_wrap_text(text, font, width - font_size) for _, text in (original, *cells)]
    line_height = round(1.3 * font_size)
    step_x = width + gap
    step_y = height + line_height * max(map(len, captions)) + font_size // 2 + gap
    size = ((column_count + 1) * step_x + gap, -(-len(cells) // column_count) * step_y + gap)
    sheet = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(sheet)
    positions = [
        (0, 0),
        *((1 + index % column_count, index // column_count) for index in range(len(cells))),
    ]
    for (image, _), lines, (column, row) in zip(
        [original, *cells], captions, positions, strict=True
    ):
        left = gap + column * step_x
        top = gap + row * step_y
        sheet.paste(image, (left, top))
        for index, text in enumerate(lines):
            corner = (left + font_size // 3, top + height + font_size // 4 + index * line_height)
            draw.text(corner, text, "black", font)
    return np.asarray(sheet)


def _wrap_text(text: str, font: ImageFont.BaseImageFont, width: int) -> list[str]:
    """Split `text` between words into lines of at most `width` pixels."""
    lines = []
    for paragraph in text.splitlines():
        lines.append("")
        for word in paragraph.split():
            if lines[-1] and font.getlength(f"{lines[-1]} {word}") > width:
                lines.append("")
            lines[-1] = f"{lines[-1]} {word}".lstrip()
    return lines
