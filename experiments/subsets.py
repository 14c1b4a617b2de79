"""Opens a part of a data set, so that a slow machine has fewer images to encode."""

import numpy as np
from absl import flags

from sbmtl_jax import open_images
from sbmtl_jax.data.episodes import keep_classes
from sbmtl_jax.data.sets import ImageSet

CLASSES = flags.DEFINE_integer("classes", None, "Use only so many of a set, evenly spread.")
IMAGES = flags.DEFINE_integer("images_per_class", None, "Use only so many of each.")


def opened(spec: str) -> ImageSet:
    data = open_images(spec)
    count = len(data.classes)
    classes = np.linspace(0, count - 1, min(CLASSES.value or count, count)).round().astype(int)
    return keep_classes(data, classes, IMAGES.value)
