"""Decodes an image file into upright pixels."""

import io

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from batchline.core.errors import InvalidInput

# Pillow reads many more formats, some through other programs.
_FORMATS = ("JPEG", "PNG", "WEBP")
_UPRIGHT: dict[object, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode_image(data: bytes, mode: str, alpha: str | None, max_pixels: int) -> Image.Image:
    """Decode the first frame in `mode`, RGB or L, rotated as a viewer shows it.

    Raise InvalidInput if the file is damaged, too large or of another format.
    """
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > max_pixels:
            raise Image.DecompressionBombError
        image.load()
    except UnidentifiedImageError:
        raise InvalidInput(f"expected a JPEG, PNG or WebP file, {_seen(data)}", "image") from None
    except Image.DecompressionBombError:
        raise InvalidInput(f"the image has more than {max_pixels} pixels", "image") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise InvalidInput(f"the file is damaged: {error}", "image") from None
    turn = _turn(image)
    flat = _flatten(image, mode, alpha)
    return flat if turn is None else flat.transpose(turn)


def _turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation))
    except Exception:
        # Damaged EXIF is common, and viewers show such a picture as it is stored.
        return None


def _flatten(image: Image.Image, mode: str, alpha: str | None) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey at 255 instead of scaling it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if alpha != "drop":
            image = _laid_on(image, alpha) if alpha else _made_visible(image)
    return image if image.mode == mode else image.convert(mode)


def _made_visible(image: Image.Image) -> Image.Image:
    """Lay the image on white, as a page shows it, or on black if it would vanish on white."""
    on_white = _laid_on(image, "white")
    vanishes = np.asarray(on_white).min() == 255 and image.getbbox() is not None
    return _laid_on(image, "black") if vanishes else on_white


def _laid_on(image: Image.Image, colour: str) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, colour), image)


def _seen(data: bytes) -> str:
    if data.startswith((b"/9j/", b"iVBOR", b"UklGR", b"data:")):
        return 'got its base64 text; send the bytes, or in JSON {"b64": "…"}, encoded once'
    if data.startswith((b"http://", b"https://")):
        return "got a URL; send the file itself"
    return f"got {len(data)} bytes that are none of these"
