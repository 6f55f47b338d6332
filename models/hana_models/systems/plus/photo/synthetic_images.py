"""Synthetic screenshots, charts and drawings, which datasets of photographs lack.

They replace a fraction of the training crops, so that the tables and the network learn sharp edges
on flat backgrounds. Each depends only on its seed.
"""

import functools
from importlib.resources import files

import numpy as np
from PIL import Image, ImageDraw, ImageFont

FONTS = ("DejaVuSans", "DejaVuSans-Bold", "DejaVuSansMono", "DejaVuSerif", "STIXGeneral", "cmss10")
"""These fonts are distributed with Matplotlib, so no system font is needed."""
FONT_SIZES = (11, 12, 13, 14, 16, 18, 22, 28, 40)
LINES_PER_FONT = 6
CHARACTER_POOL = (
    "eeeeeettttaaaaooooiiinnnsssrrrhhllddccuumfpgwybvkxETASICRNPM0123456789.,:-()/" + 14 * " "
)
OVERSAMPLING = 2
"""Curves are drawn this much larger and then reduced, which smooths their edges."""

type Color = tuple[int, ...]


def sample_synthetic_crop(crop: np.ndarray, probability: float, seed: int) -> np.ndarray:
    """Return `crop`, or with the given probability a synthetic image of its size.

    Args:
        crop: A square crop, uint8 [size, size, 3].
        probability: The probability of replacing the crop.
        seed: The random seed.
    """
    rng = np.random.default_rng(seed)
    return generate_synthetic_image(len(crop), rng) if rng.random() < probability else crop


def generate_synthetic_image(size: int, rng: np.random.Generator) -> np.ndarray:
    """Generate a screenshot, a chart or a drawing, uint8 [size, size, 3].

    Args:
        size: The side of the image in pixels.
        rng: The random number generator.
    """
    image_type = rng.choice(3, p=[0.45, 0.25, 0.3])
    is_light = rng.random() < 0.75
    background = _sample_gray(rng, is_light)
    foreground = _sample_gray(rng, not is_light)
    if image_type == 0:
        image = Image.new("RGB", (size, size), background)
        _draw_panels(image, rng, is_light)
        for _ in range(rng.integers(1, 5)):
            _draw_paragraph(
                image, rng, foreground if rng.random() < 0.75 else _sample_color(rng), max_lines=14
            )
    else:
        image = Image.new("RGB", (OVERSAMPLING * size,) * 2, background)
        (_draw_chart if image_type == 1 else _draw_shapes)(image, rng, foreground)
        image = image.reduce(OVERSAMPLING)
        for _ in range(rng.integers(4)):
            _draw_paragraph(image, rng, foreground, max_lines=2)
    return np.array(image)


def _sample_gray(rng: np.random.Generator, is_light: bool) -> Color:
    """Sample pure white or black about half of the time, and otherwise a tinted color near it."""
    distance = (rng.integers(40) + rng.integers(14, size=3)) * (rng.random() < 0.55)
    return tuple((255 - distance if is_light else distance).tolist())


def _sample_color(rng: np.random.Generator) -> Color:
    return tuple(rng.integers(256, size=3).tolist())


def _sample_box(rng: np.random.Generator, size: int) -> list[int]:
    """Sample left, top, right and bottom coordinates, which may lie outside the image."""
    corner = rng.integers(-size // 4, size, size=2)
    return [*corner.tolist(), *(corner + 4 + size * rng.random(2) ** 2).astype(int).tolist()]


def _draw_panels(image: Image.Image, rng: np.random.Generator, is_light: bool) -> None:
    """Draw rectangles that resemble windows, buttons and separators."""
    draw = ImageDraw.Draw(image)
    for _ in range(rng.integers(8)):
        fill = _sample_gray(rng, is_light) if rng.random() < 0.7 else _sample_color(rng)
        outline = 3 * (int(rng.integers(90, 220)),) if rng.random() < 0.6 else None
        draw.rounded_rectangle(
            _sample_box(rng, image.width), int(rng.choice([0, 0, 4, 8])), fill, outline
        )


@functools.cache
def _render_text_line(font: str, size: int, line_index: int) -> Image.Image:
    """Render the mask of a line of random words. Rendering is slow, so the lines are cached."""
    path = files("matplotlib") / "mpl-data" / "fonts" / "ttf" / f"{font}.ttf"
    text = "".join(
        np.random.default_rng((size, line_index)).choice(list(CHARACTER_POOL), 1200 // size)
    )
    mask = Image.new("L", (512, 3 * size // 2))
    ImageDraw.Draw(mask).text((0, 0), text, 255, ImageFont.truetype(str(path), size))
    return mask


def _draw_paragraph(
    image: Image.Image, rng: np.random.Generator, foreground: Color, max_lines: int
) -> None:
    font = str(rng.choice(FONTS))
    size = int(rng.choice(FONT_SIZES))
    left, top = rng.integers(-image.width // 4, image.width * 3 // 4, size=2).tolist()
    leading = int(size * rng.uniform(1.2, 2))
    length = rng.uniform(3 * size, 400)
    for row in range(rng.integers(1, max_lines + 1)):
        line = _render_text_line(font, size, int(rng.integers(LINES_PER_FONT)))
        start = int(rng.integers(112))
        part = line.crop((start, 0, start + int(length * rng.uniform(0.5, 1)), line.height))
        image.paste(foreground, (left, top + row * leading), part)


def _draw_chart(image: Image.Image, rng: np.random.Generator, foreground: Color) -> None:
    """Draw a grid, a frame, and curves with markers or bars."""
    draw = ImageDraw.Draw(image)
    size = image.width
    grid_color = 3 * (int(rng.integers(120, 235)),)
    for offset in range(
        rng.integers(100), size if rng.random() < 0.6 else 0, rng.integers(60, 260)
    ):
        draw.line([(offset, 0), (offset, size)], grid_color, OVERSAMPLING)
        draw.line([(0, offset), (size, offset)], grid_color, OVERSAMPLING)
    draw.rectangle(_sample_box(rng, 2 * size), outline=foreground, width=int(rng.integers(2, 5)))
    for _ in range(rng.integers(1, 6)):
        color = _sample_color(rng)
        x = np.linspace(-20, size + 20, rng.integers(4, 30))
        y = (
            rng.uniform(0, size)
            + rng.normal(rng.normal(0, 15), rng.uniform(2, 50), len(x)).cumsum()
        )
        points = list(zip(x, y, strict=True))
        style = rng.random()
        radius = rng.uniform(4, 12)
        if style > 0.3:
            draw.line(points, color, int(rng.integers(2, 8)), "curve")
        for point_x, point_y in points if style < 0.65 else []:
            if style < 0.15:
                draw.rectangle([point_x, min(point_y, size), point_x + 3 * radius, size], color)
            else:
                draw.circle((point_x, point_y), radius, color)


def _draw_shapes(image: Image.Image, rng: np.random.Generator, foreground: Color) -> None:
    """Draw flat polygons, ellipses and strokes in a few colors, some with an outline."""
    draw = ImageDraw.Draw(image)
    size = image.width
    palette = [foreground, *(_sample_color(rng) for _ in range(rng.integers(1, 6)))]
    for _ in range(rng.integers(3, 25)):
        box = _sample_box(rng, size)
        fill = palette[rng.integers(len(palette))]
        style = rng.random()
        outline = foreground if rng.random() < 0.4 else None
        width = int(rng.integers(2, 9))
        if style < 0.35:
            draw.ellipse(box, fill, outline, width)
        elif style < 0.6:
            draw.arc(box, rng.uniform(0, 360), rng.uniform(0, 360), fill, width)
        else:
            corners = [tuple(p) for p in rng.uniform(box[:2], box[2:], (rng.integers(3, 6), 2))]
            draw.polygon(corners, fill)
            draw.line([*corners, corners[0]], outline or fill, width)
