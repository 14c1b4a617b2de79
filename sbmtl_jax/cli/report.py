"""Make tables and a figure from the results under one or more folders.

sbmtl report runs/eurosat runs/isic --out=runs/report
"""

import sys

from absl.flags import FlagValues

from sbmtl_jax.cli import flags

TAKES_ARGUMENTS = True


def define(values: FlagValues) -> None:
    flags.define_text(values, "out", "Give a folder for tables.md and figure.png.")


def run(values: FlagValues, *folders: str) -> None:
    flags.require(values, "out")

    from sbmtl_jax.reports.report import write_report

    # The tables hold ψ and ±, which not every terminal's encoding has.
    encoding = sys.stdout.encoding or "utf-8"
    text = write_report(folders, values.out)
    print(text.encode(encoding, "replace").decode(encoding), end="")
