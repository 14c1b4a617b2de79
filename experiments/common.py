"""What the experiments share."""

import json
import logging
import sys
from collections.abc import Callable
from pathlib import Path

from absl import flags

from sbmtl_jax.errors import Diverged, InputError, Stopped
from sbmtl_jax.runtime import files

EXPORT = flags.DEFINE_string("export", None, "Also write small copies of the results here.")


def export(results: Path, folder: Path) -> None:
    """Copies each results.json, less what is large or names the images."""
    for path in sorted(results.glob("*/results.json")):
        found = json.loads(path.read_bytes())
        del found["confusion"], found["mistakes"]
        found["episode_accuracies"] = [round(x, 2) for x in found["episode_accuracies"]]
        text = json.dumps(found, separators=(",", ":"))
        files.write_text(folder / f"{path.parent.name}.json", text + "\n")


def report_errors(main: Callable[[list[str]], None]) -> Callable[[list[str]], None]:
    def run(arguments: list[str]) -> None:
        logging.getLogger().setLevel(logging.WARNING)  # absl would print every library's notes.
        logging.getLogger("sbmtl_jax").setLevel(logging.INFO)
        try:
            main(arguments)
        except (InputError, Diverged, Stopped) as error:
            sys.exit(str(error))

    return run
