"""The orientation and the memory layout of JPEGs that torchcodec decodes."""

import pickle

import numpy as np

from tests.tnf_core.kinds.test_image_jpeg import PHOTOGRAPH, encode_image, read_with_pillow
from tnf_core.kinds.image import Image as ImageKind


def test_exif_segment_between_scans_is_ignored_as_by_pillow():
    rotated, content = encode_image(orientation=6), encode_image(progressive=True)
    segment = rotated[rotated.index(b"\xff\xe1") : rotated.index(b"\xff\xdb")]
    first_scan_end = content.index(b"\xff\xc4", content.index(b"\xff\xda"))
    content = content[:first_scan_end] + segment + content[first_scan_end:]
    pixels = ImageKind(size=64).preprocess_sample(content, "jpg").signal
    np.testing.assert_allclose(pixels, read_with_pillow(content, 64), atol=2, rtol=0)


def test_crop_that_needs_no_resize_is_pickled_without_a_copy():
    pixels = ImageKind(size=PHOTOGRAPH.height).preprocess_sample(encode_image(), "jpg").signal
    buffers = []
    pickle.dumps(pixels, protocol=5, buffer_callback=buffers.append)
    assert [buffer.raw().nbytes for buffer in buffers] == [pixels.nbytes]
