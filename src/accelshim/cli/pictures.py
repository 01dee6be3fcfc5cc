"""Reading `--image` and `--mask` as they look in a viewer, however they were saved."""

from __future__ import annotations

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps

from accelshim.base.errors import OptionError

_WHITE = {"I": 65535, "F": 1.0}  # of Pillow's wide grey modes, which its `convert` clips in place of scaling
_SAME_COLOUR = 32  # levels of 255


def read_picture(path: Path, option: str) -> Image.Image:
    """The upright picture in 8-bit sRGB. A transparent part is white in an image, and unpainted in a mask."""
    try:
        with Image.open(path) as file:
            picture = _in_8_bits(ImageOps.exif_transpose(file))
            rgba = picture.convert("RGBA")
        if option == "mask":
            return _mask(rgba)
        return Image.composite(_in_srgb(picture), Image.new("RGB", rgba.size, "white"), rgba.getchannel("A"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError, ImageCms.PyCMSError) as error:
        raise OptionError(f"--{option} {path} cannot be read as a picture: {error}") from error


def _in_8_bits(picture: Image.Image) -> Image.Image:
    if (white := _WHITE.get(picture.mode.partition(";")[0])) is None:
        return picture
    values = np.asarray(picture)
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values run from {values.min()} to {values.max()}, not 0 to {white}. Save it as a PNG.")
    narrow = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if (transparent := picture.info.get("transparency")) is not None:
        narrow.putalpha(Image.fromarray(values != transparent))
    return narrow


def _in_srgb(picture: Image.Image) -> Image.Image:
    """Phones save Display P3, and print tools CMYK, each with a profile that says what the numbers mean."""
    colours = picture if picture.mode == "CMYK" else picture.convert("RGBA").convert("RGB")
    profile = picture.info.get("icc_profile") or b""
    if profile[16:20].strip() == colours.mode.encode():  # its colour space; a converted file may keep a stale profile
        ours = ImageCms.createProfile("sRGB")
        colours = ImageCms.profileToProfile(colours, io.BytesIO(profile), ours, outputMode="RGB") or colours
    return colours.convert("RGB")


def _mask(rgba: Image.Image) -> Image.Image:
    """White is painted, and so is a stroke of one colour on a transparent layer."""
    alpha, pixels = rgba.getchannel("A"), np.asarray(rgba)
    visible = pixels[pixels[..., 3] > pixels[..., 3].max() // 2, :3]
    if (pixels[..., 3] < 128).any():
        bright = visible.size > 0 and visible.max() >= 128
        if bright and np.ptp(visible, axis=0).max() < _SAME_COLOUR:
            return alpha.point(lambda level: round(level * 255 / int(pixels[..., 3].max()))).convert("RGB")
        if not bright or np.ptp(visible, axis=1).max() >= _SAME_COLOUR:
            raise ValueError(
                "it could mean its transparent part or the rest. Make it white where to paint, and black elsewhere."
            )
    return Image.composite(rgba.convert("RGB"), Image.new("RGB", rgba.size), alpha)
