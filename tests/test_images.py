import base64
import textwrap

import numpy as np
import pytest
from PIL import Image

from mmserve.vision import images
from tests.samples import image_bytes, noise_image


def read(data):
    return np.asarray(images.to_upright_rgb(images.open_image(data)))


def test_base64_as_people_send_it():
    data = bytes(range(256)) * 2
    text = base64.b64encode(data).decode()
    forms = [
        text,
        f"data:image/jpeg;base64,{text}",
        textwrap.fill(text, 76),
        text.rstrip("="),
        base64.urlsafe_b64encode(data).decode(),
    ]
    assert len(set(forms)) == 5
    assert {images.decode_base64(form) for form in forms} == {data}


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_orientation_is_applied_once(kind):
    upright, exif = noise_image(30, 20), Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(read(image_bytes(upright.rotate(90, expand=True), kind, exif=exif)), upright)


@pytest.mark.parametrize(("ink", "paper"), [(0, 255), (255, 0)])
def test_text_on_transparency_stays_visible(ink, paper):
    image = Image.new("RGBA", (2, 1), (ink, ink, ink, 0))
    image.putpixel((0, 0), (ink, ink, ink, 255))
    assert read(image_bytes(image))[0, :, 0].tolist() == [ink, paper]


def test_a_colour_key_is_transparent():
    image = Image.frombytes("RGB", (2, 1), bytes([0, 0, 0, 1, 2, 3]))
    assert read(image_bytes(image, transparency=(1, 2, 3)))[0, :, 0].tolist() == [0, 255]


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_16_bits_are_scaled_not_clipped(kind):
    image = Image.fromarray(np.array([[0, 819, 4095]], np.uint16))
    assert read(image_bytes(image, kind))[0, :, 0].tolist() == [0, 51, 255]


def test_too_many_pixels_are_refused_before_decoding():
    with pytest.raises(images.ImageError, match="scale it down"):
        images.open_image(image_bytes(Image.new("1", (9000, 9000)))[:200])
