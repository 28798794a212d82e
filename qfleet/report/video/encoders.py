"""Writes RGB frames of one size to a file, one at a time."""

import itertools
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

from PIL import GifImagePlugin, Image, ImageChops

from qfleet.errors import InputError

_SHORTEST_GIF_DELAY = 2  # In hundredths of a second. Browsers slow anything shorter to 10.


def write_gif(frames: Iterator[Image.Image], fps: float, path: Path) -> None:
    """Pillow's own `save` would hold every frame until the last one has come."""
    previous, elapsed = None, 0
    with path.open("wb") as file:
        for count, frame in enumerate(frames, 1):
            # Rounding the running total keeps the mean rate true.
            delay = round(100 * count / fps) - elapsed
            if previous is None:
                delay = max(delay, _SHORTEST_GIF_DELAY)
                file.writelines(GifImagePlugin.getheader(frame.quantize(), info={"loop": 0})[0])
                changed = (0, 0, *frame.size)
            elif delay < _SHORTEST_GIF_DELAY:
                continue
            else:
                changed = ImageChops.difference(frame, previous).getbbox() or (0, 0, 1, 1)
            patch = frame.crop(changed).quantize()
            options = {"duration": 10 * delay, "disposal": 1, "include_color_table": True}
            file.writelines(GifImagePlugin.getdata(patch, changed[:2], **options))
            previous, elapsed = frame, elapsed + delay
        file.write(b";")


def write_mp4(frames: Iterator[Image.Image], fps: float, path: Path) -> None:
    try:
        import av
    except ImportError as error:
        raise InputError(
            f"Writing .mp4 needs the av package, which does not import ({error}). Install it "
            'with: pip install ".[video]" in a checkout of qfleet. Or write a .gif.'
        ) from None
    first = next(frames)
    # Every player takes the pixel format yuv420p, and it needs even sides.
    width, height = (side + side % 2 for side in first.size)
    rate = Fraction(fps).limit_denominator(1001)
    with av.open(str(path.absolute()), "w", "mp4", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("h264", rate, width=width, height=height, pix_fmt="yuv420p")
        for frame in itertools.chain([first], frames):
            even = frame.resize((width, height), Image.Resampling.NEAREST)
            container.mux(stream.encode(av.VideoFrame.from_image(even)))
        container.mux(stream.encode(None))


ENCODERS = {".gif": write_gif, ".mp4": write_mp4}
