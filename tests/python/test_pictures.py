"""Pictures as cameras and editors save them, and as transfers leave them."""

import io
import resource
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

import memory
from common import generate, psnr
from networks import pictures

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
PRIMARIES = {
    "Display P3": [(0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)],
    "Adobe RGB": [(0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446)],
}
WHITE = (0.9642, 1.0, 0.8249)


def xyz(values):
    return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(value * 65536) for value in values))


def gamma(power):
    return b"curv\0\0\0\0" + struct.pack(">IHH", 1, round(power * 256), 0)


def icc(space, tags, kind=b"mntr", connection=b"XYZ "):
    """A profile of version 2 with these tags."""
    tags, table, data = tags | {b"wtpt": xyz(WHITE)}, b"", b""
    for name, contents in tags.items():
        table += name + struct.pack(">II", 132 + 12 * len(tags) + len(data), len(contents))
        data += contents + bytes(-len(contents) % 4)
    header = struct.pack(">I4xI", 132 + len(table) + len(data), 0x02100000) + kind + space + connection
    header += struct.pack(">6H", 2020, 1, 1, 0, 0, 0) + b"acsp" + bytes(28) + xyz(WHITE)[8:]
    return header.ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + data


def rgb_profile(name):
    colours = dict(zip((b"rXYZ", b"gXYZ", b"bXYZ"), map(xyz, PRIMARIES[name]), strict=True))
    return icc(b"RGB ", colours | dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), gamma(2.2)))


def cmyk_profile():
    """A press whose Lab colour is linear in its inks."""
    inks = np.stack(np.meshgrid(*[[0, 1]] * 4, indexing="ij"), -1).reshape(-1, 4)
    lab = [240, 128, 128] + inks @ [[-40, -12, -16], [-50, 24, 0], [-10, 0, 28], [-100, 0, 0]]
    table = b"mft1\0\0\0\0\4\3\2\0" + struct.pack(">9i", *np.eye(3, dtype=int).flatten() * 65536)
    table += bytes(range(256)) * 4 + lab.astype(np.uint8).tobytes() + bytes(range(256)) * 3
    return icc(b"CMYK", {b"A2B0": table, b"A2B1": table}, b"prtr", b"Lab ")


def ramp(mode):
    y, x = np.mgrid[:16, :16]
    planes = [200 - 8 * x, 70 + 8 * y, 80 + 3 * x + 2 * y, 4 * x][: len(Image.new(mode, (1, 1)).getbands())]
    return Image.frombytes(mode, (16, 16), np.stack(planes, -1).astype(np.uint8).tobytes())


@pytest.fixture
def as_read(binary, tiny):
    """The pixels that fewstep reads from a file, but for the top row, which is repainted."""
    Image.fromarray(np.arange(16)[:, None].repeat(16, 1) == 0).save("mask.png")
    return lambda name: generate(binary, "-m", tiny, "-i", name, "--mask", "mask.png", "--steps", 1)[:, :, 1:]


def as_image(picture):
    return np.asarray(picture.convert("RGB")).transpose(2, 0, 1)[None, :, 1:] / 127.5 - 1


@pytest.mark.parametrize(
    ("mode", "profile", "names"),
    [
        ("RGB", rgb_profile("Display P3"), ["a.png", "a.jpg", "a.webp"]),
        ("RGB", rgb_profile("Adobe RGB"), ["a.jpg"]),
        ("L", icc(b"GRAY", {b"kTRC": gamma(1.5)}), ["a.png", "a.jpg"]),
        ("CMYK", cmyk_profile(), ["a.jpg"]),
    ],
    ids=["Display P3", "Adobe RGB", "grey", "CMYK"],
)
def test_a_colour_profile_is_converted_as_little_cms_does(as_read, mode, profile, names):
    for name in names:
        ramp(mode).save(name, icc_profile=profile, quality=100, subsampling=0, lossless=True)
        saved, own = Image.open(name), ImageCms.ImageCmsProfile(io.BytesIO(profile))
        expected = as_image(ImageCms.profileToProfile(saved, own, SRGB, ImageCms.Intent.RELATIVE_COLORIMETRIC, "RGB"))
        assert psnr(as_image(saved), expected) < 34
        assert psnr(as_read(name), expected) >= 42, name


def save_with_chunks(name, mode="RGB", **chunks):
    info = PngImagePlugin.PngInfo()
    for kind, contents in chunks.items():
        info.add(kind.encode(), contents)
    ramp(mode).save(name, pnginfo=info)
    return name


def test_a_png_s_own_colour_chunks_count_as_a_profile(as_read, refused, tiny):
    def scaled(*values):
        return struct.pack(f">{len(values)}I", *(round(value * 100_000) for value in values))

    own = ImageCms.ImageCmsProfile(io.BytesIO(rgb_profile("Display P3")))
    expected = as_image(ImageCms.profileToProfile(ramp("RGB"), own, SRGB))
    p3 = scaled(0.3127, 0.329, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06)
    assert psnr(as_read(save_with_chunks("codes.png", cICP=bytes([12, 4, 0, 1]))), expected) >= 42
    assert psnr(as_read(save_with_chunks("measures.png", cHRM=p3, gAMA=scaled(1 / 2.2))), expected) >= 38
    for mode in ("RGB", "L"):
        light = (as_image(ramp(mode)) + 1) / 2
        encoded = 2 * np.where(light > 0.0031308, 1.055 * light ** (1 / 2.4) - 0.055, 12.92 * light) - 1
        assert psnr(as_read(save_with_chunks("linear.png", mode, gAMA=scaled(1))), encoded) >= 42
    plain = as_read(save_with_chunks("plain.png"))
    srgb = scaled(0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
    for chunks in [{"gAMA": scaled(0.45455), "cHRM": srgb}, {"cICP": bytes([1, 13, 0, 1])}]:
        assert np.array_equal(as_read(save_with_chunks("same.png", **chunks)), plain)
    high_range = save_with_chunks("pq.png", cICP=bytes([9, 16, 0, 1]))
    refused(["generate", "-m", tiny, "-i", high_range], ["pq.png", "cICP", "sRGB"])


def test_an_srgb_profile_changes_no_pixel_and_a_broken_one_is_named(as_read, refused, tiny):
    ramp("RGB").save("plain.png")
    ramp("RGB").save("tagged.png", icc_profile=SRGB.tobytes())
    assert np.array_equal(as_read("tagged.png"), as_read("plain.png"))
    ramp("RGB").save("broken.jpg", icc_profile=SRGB.tobytes()[:100])
    refused(["generate", "-m", tiny, "-i", "broken.jpg"], ["broken.jpg", "colour profile", "sRGB"])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.jpg", {}),
        ("a.jpg", {"progressive": True}),
        ("a.jpg", {"restart_marker_rows": 1}),
        ("a.png", {}),
        ("a.webp", {}),
        ("a.webp", {"lossless": True}),
        ("a.bmp", {}),
        ("a.gif", {}),
    ],
)
def test_a_picture_that_is_cut_short_is_refused(binary, refused, tiny, name, options):
    Image.open(pictures("data", 1, 96) / "0.png").save(name, **options)
    whole = Path(name).read_bytes()
    # Phones put a video after the picture.
    Path(name).write_bytes(whole + b"more" * 9)
    generate(binary, "-m", tiny, "-i", name, "--steps", 1)
    for share in (0.02, 0.3, 0.6, 0.9, 0.99):
        Path(name).write_bytes(whole[: int(share * len(whole))])
        refused(["generate", "-m", tiny, "-i", name], [name])


def gif(screen, frame):
    """One pixel's data, under these claims."""
    start = b"GIF89a" + struct.pack("<HH", screen, screen) + b"\x80\0\0" + bytes(6)
    return start + b"," + struct.pack("<4H", 0, 0, frame, frame) + b"\0\2\2\x44\1\0;"


def test_pictures_that_claim_huge_sizes_are_skipped_in_little_memory(binary, refused, tiny):
    data = pictures("data", 2)
    for number, claims in enumerate([(11_000, 1), (11_000, 11_000), (1, 11_000), (65_535, 1)]):
        (data / f"claim-{number}.gif").write_bytes(gif(*claims))
        refused(["generate", "-m", tiny, "-i", data / f"claim-{number}.gif"], [f"claim-{number}.gif"])
    train = [binary, "finetune", "-m", tiny, "--data", data, "--iterations", "1", "-t", "2", "-o"]
    assert memory.measure(*train, "out").peak_mb < 150

    Image.new("1", (12_000, 12_000)).convert("P").save(data / "blank.png")
    Image.new("RGB", (9_000, 9_000)).save(data / "blank.jpg", progressive=True)

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (600 << 20, 600 << 20))

    result = subprocess.run([*train, "capped"], capture_output=True, text=True, preexec_fn=limit)
    assert result.returncode == 0 and "skipped 6" in result.stderr and "using 2 pictures" in result.stderr
