"""List the images that are best to label next, from no labels on.

sbmtl suggest --query=photos/ --count=20 --out=next.csv
sbmtl suggest --query=photos/ --support=next.csv --out=next2.csv

Fill in the list's labels, and it serves as --support.
"""

import csv
from pathlib import Path

from absl.flags import DEFINE_boolean, DEFINE_integer, FlagValues

from sbmtl_jax.cli import fit, flags
from sbmtl_jax.data.sets import LabelColumns
from sbmtl_jax.errors import InputError


def define(values: FlagValues) -> None:
    flags.define_text(values, "query", "Give the folder of images to choose from.")
    fit.define_support(values)
    DEFINE_integer("count", 20, "How many images to list.", flag_values=values)
    flags.define_text(values, "out", "The CSV to write.", "next.csv")
    text = "Draw the images at random, for sbmtl predict --audit."
    DEFINE_boolean("audit", False, text, flag_values=values)
    fit.define_features(values)


def run(values: FlagValues) -> None:
    flags.require(values, "query", "out")

    from sbmtl_jax import outputs
    from sbmtl_jax.data.labels.folders import portable
    from sbmtl_jax.data.sources import open_labelled
    from sbmtl_jax.labelling.suggestions import suggest
    from sbmtl_jax.labelling.watching import list_images

    out, query = Path(values.out).expanduser(), Path(values.query).expanduser()
    fit.refuse_support_as_out(values)
    outputs.check(out)
    listed = {name: x for name, x in list_images(query.absolute(), out).items() if not x.problem}
    labelled, labels = [], []
    if values.support:
        data = open_labelled(values.support, flags.read(LabelColumns, values), whole=False)
        labelled, labels = list(data.images), data.labels.tolist()
    elif given := [name for name in flags.COLUMNS if values[name].present]:
        raise InputError(f"--{given[0]} does nothing without --support; drop it.")
    images = [file.path for file in listed.values()]
    names = [portable(str(x)) for x in images] if query.is_absolute() else list(listed)
    chosen = suggest(images, values.count, labelled, labels, values.audit, **fit.settings(values))
    if not chosen:
        raise InputError(f"Every image in {query} is labelled, or is a near copy of one that is.")
    with outputs.output(out) as table, table.open("w", encoding="utf-8", newline="") as file:
        rows = [(outputs.as_text(names[position], "./"), "") for position in chosen]
        csv.writer(file).writerows([("path", "label"), *rows])
    print(f"Listed {len(chosen):,} images to label: {out}")
