"""Pictures and sound, from a file or made up. Pillow and SciPy are imported only for a model that needs them."""

from pathlib import Path
from typing import Any

import numpy as np

from fastpatch.cli import mistakes

PICTURE_SIDE, SECONDS = 448, 10


def picture(path: Path | None) -> Any:
    from PIL import Image, ImageOps

    if path is None:  # smooth patches of colour, which are more like a photograph than noise is
        patches = np.random.default_rng(0).integers(256, size=(14, 14, 3), dtype=np.uint8)
        return Image.fromarray(patches).resize((PICTURE_SIDE, PICTURE_SIDE))
    with mistakes.prefixed("--image"), Image.open(path) as opened:
        return ImageOps.exif_transpose(opened).convert("RGB")


def sound(path: Path | None, rate: int) -> np.ndarray:
    """One channel at `rate`, from -1 to 1."""
    if path is None:  # syllables of a gliding tone, over a little noise
        time = np.arange(SECONDS * rate) / rate
        tone = sum(np.sin(harmonic * (900 * time + 60 * np.sin(5 * time))) / harmonic for harmonic in range(1, 9))
        noise = np.random.default_rng(0).normal(size=len(time))
        return (0.2 * tone * np.sin(9 * time) ** 2 + 0.01 * noise).astype(np.float32)
    with mistakes.prefixed(f"--audio: cannot read {str(path)!r} as a WAV file"):
        from scipy.io import wavfile
        from scipy.signal import resample_poly

        own_rate, samples = wavfile.read(path)
        if not len(samples):
            raise ValueError("it holds no sound")
    mono = samples.reshape(len(samples), -1).mean(1, dtype=np.float32)
    if samples.dtype.kind != "f":
        span = np.iinfo(samples.dtype)
        mono = 2 * (mono - span.min) / (span.max - span.min) - 1
    return resample_poly(mono, rate, own_rate).astype(np.float32)
