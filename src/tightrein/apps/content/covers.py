"""Cover candidates, with the title drawn by code, and the rule that scores them."""

import colorsys
import io
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFilter, ImageOps, ImageStat

from .lettering import LEADING, Font, fit

Colour = tuple[int, int, int]
Box = tuple[float, float, float, float]  # left, top, right and bottom, as shares of the cover

_WHITE = (255, 255, 255)
_READABLE = 4.5  # WCAG's least contrast for text


class Cover(NamedTuple):
    layout: str
    jpeg: bytes
    score: float


def poster(title: str, tags: str, font: Font, size: tuple[int, int], hue: float) -> Cover:
    """A note card on a coloured ground, with the last line highlighted."""
    canvas, (width, height) = Image.new("RGB", size, _colour(hue, 0.80, 0.5)), size
    draw, unit = ImageDraw.Draw(canvas), min(size) / 100
    for shift, fill in ((1.6 * unit, _colour(hue, 0.68, 0.48)), (0, (255, 253, 247))):
        card = (6 * unit + shift, 7 * unit + shift, width - 7 * unit + shift, height - 8 * unit + shift)
        draw.rounded_rectangle(card, 4 * unit, fill)
    for number in range(3):
        draw.circle((0.13 * width + (1.5 + 5 * number) * unit, 15 * unit), 1.5 * unit, _colour(hue, 0.68, 0.55))
    box, mark = (0.13, 0.2, 0.87, 0.76), _colour(hue, 0.85, 0.85)
    _small(canvas, tags, font, (0.13, 0.87), _colour(hue, 0.36, 0.4))
    return _titled("poster", canvas, title, font, box, _colour(hue, 0.14, 0.3), 0, mark)


def card(title: str, tags: str, font: Font, size: tuple[int, int], picture: Image.Image) -> Cover:
    """The picture above, and the title below it in the picture's own tint."""
    hue, (width, height), edge = _hue(picture), size, min(size) // 22
    canvas, frame = Image.new("RGB", size, _colour(hue, 0.95, 0.5)), (width - 2 * edge, int(height * 0.56))
    mask = Image.new("L", (frame[0] * 2, frame[1] * 2))
    ImageDraw.Draw(mask).rounded_rectangle((0, 0, *mask.size), edge * 1.5, 255)
    canvas.paste(_cropped(picture, frame), (edge, edge), mask.reduce(2))
    _small(canvas, tags, font, (0.075, 0.95), _colour(hue, 0.36, 0.4))
    box, ink = (0.075, 0.625, 0.925, 0.905), _colour(hue, 0.15, 0.4)
    return _titled("card", canvas, title, font, box, ink, _sharp(picture, frame), _colour(hue, 0.83, 0.7))


def photo(title: str, tags: str, font: Font, size: tuple[int, int], picture: Image.Image) -> Cover:
    """The picture fills the cover. The title lies on its calmer end, which is shaded unless it is pale."""
    canvas, hue = _cropped(picture, size), _hue(picture)
    box = min((0.08, 0.06, 0.92, 0.40), (0.08, 0.60, 0.92, 0.94), key=lambda box: _busy(canvas, box))
    ground = ImageStat.Stat(_under(canvas, box))
    pale, brightest = ground.mean[0] > 165, ground.mean[0] + 2 * ground.stddev[0]
    shade = 128 if pale else 255 * min(0.8, max(0.2, 1 - 80 / max(brightest, 1)))  # no more than the title needs
    fade = (
        Image.linear_gradient("L").point(lambda y: shade * (y > 135)).filter(ImageFilter.GaussianBlur(20)).resize(size)
    )
    canvas.paste(_WHITE if pale else _colour(hue, 0.07, 0.4), mask=fade if box[1] > 0.5 else ImageOps.flip(fade))
    ink = _colour(hue, 0.15, 0.4) if pale else _WHITE
    return _titled("photo", canvas, title, font, box, ink, _sharp(picture, size), None)


def opened(data: bytes) -> Image.Image:
    """Upright and opaque. Nothing of the camera's data, such as its place, reaches a cover."""
    picture = Image.open(io.BytesIO(data))
    picture.thumbnail((3_000, 3_000))
    clear = ImageOps.exif_transpose(picture).convert("RGBA")
    (flat := Image.new("RGB", clear.size, _WHITE)).paste(clear, mask=clear)
    return flat


def _titled(
    layout: str, canvas: Image.Image, title: str, font: Font, box: Box, ink: Colour, sharp: float, mark: Colour | None
) -> Cover:
    """The score: up to 1 each for large letters and a whole, sharp picture, less up to 1 for detail under the title."""
    left, top, right, bottom = _pixels(canvas, box)
    largest, draw = min(canvas.size) * 0.17, ImageDraw.Draw(canvas)
    lines, size = fit(font.drawable(title), font, right - left, bottom - top, largest)
    ground = ImageStat.Stat(_under(canvas, box))
    worst = ground.mean[0] + 2 * ground.stddev[0] * (1 if ink == _WHITE else -1)
    dark, light = sorted((max(grey, 0) / 255) ** 2.2 + 0.05 for grey in (worst, sum(ink) / 3))
    score = size / largest + sharp - _busy(canvas, box) if light / dark >= _READABLE else 0
    face = font.at(size)
    for number, line in enumerate(lines):
        y = (top + bottom) / 2 + (number - (len(lines) - 1) / 2) * size * LEADING
        if mark and number == len(lines) - 1:
            end = left + face.getlength(line.rstrip("，。！？"))
            draw.rounded_rectangle((left - size / 10, y + size * 0.16, end + size / 10, y + size * 0.6), size / 9, mark)
        draw.text((left, y), line, ink, face, "lm")
    canvas.save(jpeg := io.BytesIO(), "JPEG", quality=92, subsampling=0)
    return Cover(layout, jpeg.getvalue(), round(score, 2))


def _small(canvas: Image.Image, tags: str, font: Font, at: tuple[float, float], ink: Colour) -> None:
    face, shown = font.at(min(canvas.size) * 0.036), [tag for tag in tags.split()[:3] if font.drawable(tag) == tag]
    while face.getlength("   ".join(shown)) > canvas.width * (1 - 2 * at[0]):
        shown.pop()
    ImageDraw.Draw(canvas).text((at[0] * canvas.width, at[1] * canvas.height), "   ".join(shown), ink, face, "lm")


def _pixels(canvas: Image.Image, box: Box) -> Box:
    return box[0] * canvas.width, box[1] * canvas.height, box[2] * canvas.width, box[3] * canvas.height


def _under(canvas: Image.Image, box: Box) -> Image.Image:
    return canvas.resize((120, 60), box=_pixels(canvas, box)).convert("L")


def _busy(canvas: Image.Image, box: Box) -> float:
    edges = ImageOps.crop(_under(canvas, box).filter(ImageFilter.FIND_EDGES), 1)
    return min(ImageStat.Stat(edges).mean[0] / 20, 1)


def _cropped(picture: Image.Image, frame: tuple[int, int]) -> Image.Image:
    """It keeps the part with most detail, and the middle among equals."""

    def detail(at: float) -> float:
        return _busy(ImageOps.fit(picture, (frame[0] // 8, frame[1] // 8), centering=(at, at)), (0, 0, 1, 1))

    best = max((0.5, 0.3, 0.7, 0.1, 0.9), key=lambda at: detail(at) * (1 - abs(at - 0.5) / 4))
    return ImageOps.fit(picture, frame, centering=(best, best))


def _sharp(picture: Image.Image, frame: tuple[int, int]) -> float:
    """1, or less if it is cropped, or enlarged by over a half."""
    small, large = sorted((picture.width / frame[0], picture.height / frame[1]))
    return min(1, 1.5 * small) * (0.6 + 0.4 * small / large)


def _hue(picture: Image.Image) -> float:
    return colorsys.rgb_to_hls(*ImageStat.Stat(picture.resize((32, 32))).mean)[0]


def _colour(hue: float, lightness: float, saturation: float) -> Colour:
    red, green, blue = (round(255 * each) for each in colorsys.hls_to_rgb(hue, lightness, saturation))
    return red, green, blue
