"""Pictures as people save them. Each must be read as it looks."""

import numpy as np
import pytest
from PIL import Image, ImageCms

from accelshim.base.errors import OptionError
from accelshim.cli.pictures import read_picture
from tests.cli.support import levels_apart, stock
from tests.releases import needs

GREYS = np.arange(256, dtype=np.uint8).reshape(16, 16)
SHAPE = np.zeros((16, 16), np.uint8)
SHAPE[2:6, 3:12] = 255
COLOURS = np.dstack([GREYS, GREYS.T, SHAPE])


@pytest.fixture
def read(tmp_path):
    def saved_and_read(picture, option="image", name="a.png", **settings):
        picture = picture if isinstance(picture, Image.Image) else Image.fromarray(picture)
        picture.save(tmp_path / name, **settings)
        found = read_picture(tmp_path / name, option)
        assert found.mode == "RGB"
        return np.asarray(found, dtype=int)

    return saved_and_read


def layer(colour, alpha):
    return np.dstack([np.broadcast_to(np.uint8(colour), (16, 16, 3)), alpha])


@pytest.mark.parametrize("option", ["image", "mask"])
@pytest.mark.parametrize(
    ("values", "name"),
    [
        (GREYS, "a.png"),
        (GREYS.astype("u2") * 257, "a.png"),
        pytest.param(GREYS.astype("u2") * 257, "a.pgm", marks=needs("pillow", "11", "it cannot write this file")),
        ((GREYS.astype("u2") * 257).astype(">u2"), "a.tif"),
        (GREYS.astype("f4") / 255, "a.tif"),
    ],
)
def test_grey_of_any_depth(read, values, name, option):
    assert (read(values, option, name) == GREYS[..., None]).all()


def test_values_with_no_known_white_are_refused(read):
    with pytest.raises(OptionError, match=r"from 0\.0 to 255\.0"):
        read(GREYS.astype("f4"), name="a.tif")


def test_a_palette_one_bit_and_cmyk(read):
    assert (read(Image.fromarray(COLOURS).quantize(256)) == COLOURS).all()
    assert (read(SHAPE > 0, "mask") == SHAPE[..., None]).all()
    assert (read(Image.fromarray(COLOURS).convert("CMYK"), name="a.tif") == COLOURS).all()
    assert abs(read(Image.new("CMYK", (16, 16), (0, 255, 255, 0)), name="a.jpg") - (255, 0, 0)).max() <= 2


@pytest.mark.parametrize("option", ["image", "mask"])
@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
def test_a_photo_taken_sideways_is_upright(read, option, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert (read(COLOURS[:8], option, name, exif=exif, lossless=True) == np.rot90(COLOURS[:8], -1)).all()


def test_a_colour_profile_is_applied(read):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    assert abs(read(COLOURS, icc_profile=swapped) - COLOURS[..., ::-1]).max() <= 1


@needs("pillow", "11", "it cannot write 16 bits with transparency")
def test_what_a_transparent_part_hides_stays_hidden(read):
    assert (read(layer(0, SHAPE)) == 255 - SHAPE[..., None]).all()
    assert (read(SHAPE.astype("u2") * 20, transparency=0) == np.where(SHAPE, 20, 255)[..., None]).all()


@pytest.mark.parametrize(
    "mask",
    [layer(255, SHAPE), layer((255, 0, 0), SHAPE), layer(255, SHAPE // 3), np.dstack([SHAPE | 255, SHAPE])],
    ids=["white", "a red brush", "a faint brush", "grey and alpha"],
)
def test_a_stroke_on_a_transparent_layer_is_the_mask(read, mask):
    assert (read(mask, "mask") == SHAPE[..., None]).all()


def test_other_masks_with_transparency(read):
    palette = Image.fromarray(SHAPE // 255).convert("P")
    palette.putpalette([255] * 6)
    assert (read(palette, "mask", transparency=0) == SHAPE[..., None]).all()
    assert (read(layer(SHAPE[..., None], SHAPE | 255), "mask") == SHAPE[..., None]).all()
    margin = np.where(GREYS < 240, 255, 0).astype("u1")
    assert (read(layer((SHAPE | ~margin)[..., None], margin), "mask") == SHAPE[..., None]).all()


@pytest.mark.parametrize("mask", [layer(0, SHAPE), layer(COLOURS, ~SHAPE), layer(255, SHAPE * 0)])
def test_a_mask_that_could_mean_either_side_is_refused(read, mask):
    with pytest.raises(OptionError, match="white where to paint"):
        read(mask, "mask")


def test_the_command_paints_a_16_bit_picture_under_an_alpha_mask(accelshim):
    Image.fromarray(GREYS.astype("u2") * 257).save("start.png")
    Image.fromarray(layer(255, SHAPE)).save("mask.png")
    accelshim("run", "tiny:sdxl-inpaint", "--image", "start.png", "--mask", "mask.png", "--no-compile")
    start, mask = Image.fromarray(GREYS).convert("RGB"), Image.fromarray(SHAPE)
    assert levels_apart("out.png", stock("sdxl-inpaint", image=start, mask_image=mask)) == 0
