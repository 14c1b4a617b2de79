"""Resize a set of images once, into a TFDS data set.

sbmtl prepare --data=downloads/chestx --out=prepared/chestx
"""

import logging
from pathlib import Path

from absl.flags import DEFINE_integer, FlagValues

from sbmtl_jax.cli import flags
from sbmtl_jax.data.sets import LabelColumns
from sbmtl_jax.errors import InputError
from sbmtl_jax.files import is_inside

log = logging.getLogger(__name__)


def define(values: FlagValues) -> None:
    flags.define_text(values, "data", "Give class folders, a label file or a benchmark's download.")
    flags.define_text(values, "out", "Give a new folder for the data set; later it is a --data.")
    DEFINE_integer(
        "image_size",
        224,
        "In pixels. The shipped models read 224, and the paper's 257.",
        flag_values=values,
    )
    flags.define(LabelColumns(), values)
    flags.define_levels(values)


def run(values: FlagValues) -> None:
    columns, levels = flags.read(LabelColumns, values), flags.read_levels(values)
    flags.require(values, "data", "out")
    source, out = Path(values.data).expanduser(), Path(values.out).expanduser()
    if source.is_dir() and is_inside(out, source):
        raise InputError(
            f"--out={out} is inside --data and would pass for a class; put it outside."
        )

    from sbmtl_jax.data.sources import open_images, validation_beside
    from sbmtl_jax.data.tfds.prepared import prepare
    from sbmtl_jax.progress import progress

    splits = {"train": open_images(values.data, columns, levels)}
    # Training on the prepared set must validate on the same classes as training on --data.
    if held_out := validation_beside(values.data):
        try:
            splits["val"] = open_images(held_out, columns, levels)
            log.info("Preparing %s too, as the split val.", held_out)
        except InputError as error:
            log.warning("Leaving out the held-out classes: %s", error)
    with progress("Preparing", sum(map(len, splits.values()))) as advance:
        prepare(splits, out, values.image_size, advance)
    print(out)
