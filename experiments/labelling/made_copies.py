"""The ways in which one picture becomes several files."""

import io

import numpy as np
from PIL import Image, ImageEnhance


def saved(image, quality):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=int(quality))
    return Image.open(file).convert("RGB")


def cropped(image, rng, share):
    corner = rng.uniform(0, share, 2)
    return image.crop(np.rint(np.r_[corner, corner + 1 - share] * (image.size * 2)).tolist())


def noisy(image, rng, deviation):
    return Image.fromarray(rng.normal(np.asarray(image), deviation).clip(0, 255).astype(np.uint8))


COPIES = {
    "saved again": lambda x, rng: saved(x, rng.uniform(60, 95)),
    "resized": lambda x, rng: x.resize(
        (np.array(x.size) * rng.uniform(0.5, 0.9)).astype(int).tolist()
    ),
    "relit": lambda x, rng: ImageEnhance.Brightness(noisy(x, rng, 4)).enhance(
        rng.uniform(0.85, 1.15)
    ),
    "mirrored": lambda x, rng: x.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "moved 5%": lambda x, rng: saved(noisy(cropped(x, rng, 0.05), rng, 2), 90),
    "moved 12%": lambda x, rng: saved(cropped(x, rng, 0.12), 90),
    "tilted": lambda x, rng: cropped(
        x.rotate(rng.uniform(-5, 5), Image.Resampling.BICUBIC), rng, 0.08
    ),
}
