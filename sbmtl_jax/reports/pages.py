"""What the HTML pages share: templates that escape everything, and inline thumbnails."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

import jinja2
from PIL import Image

from sbmtl_jax.data.images.levels import Levels
from sbmtl_jax.data.images.loading import ImageSource, UnreadableImage, load_image
from sbmtl_jax.outputs import write_text
from sbmtl_jax.threads import DECODERS, map_ahead

THUMBNAIL_SIZE = 112


def shortened(name: object, length: int = 80) -> str:
    """Cuts the middle out of a long name, since names tend to differ at their ends."""
    text, half = str(name), length // 2
    return text if len(text) <= length else f"{text[: half - 1]}…{text[-half:]}"


def counted(count: int, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{ending}"


def _percent(value: float | None, digits: int = 0) -> str:
    return "–" if value is None else f"{value:.{digits}f}%"


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("sbmtl_jax.reports"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(short=shortened, counted=counted, percent=_percent, commas="{:,}".format)


def write_page(path: Path, template: str, **context: object) -> None:
    write_text(path, _TEMPLATES.get_template(template).render(context))


def thumbnails(
    sources: Sequence[ImageSource], levels: Levels, size: int = THUMBNAIL_SIZE
) -> list[str | None]:
    """Returns a data URI for each image, or None for one that can no longer be read."""
    return list(map_ahead(lambda source: _thumbnail(source, size, levels), sources, DECODERS))


def _thumbnail(source: ImageSource, size: int, levels: Levels) -> str | None:
    try:
        image = Image.fromarray(load_image(source, size, levels))
    except UnreadableImage:
        return None
    # Two bits a pixel bound the page's size, however noisy its images are.
    for quality in (75, 45, 15, 0):
        encoded = io.BytesIO()
        image.save(encoded, "WEBP", quality=quality, method=2)
        if encoded.tell() <= size * size // 4:
            break
    return "data:image/webp;base64," + base64.b64encode(encoded.getvalue()).decode()
