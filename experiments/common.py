"""What the experiments share."""

import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from absl import flags
from PIL import Image

from sbmtl_jax import files
from sbmtl_jax.errors import Diverged, InputError, Stopped

EXPORT = flags.DEFINE_string("export", None, "Also write small copies of the results here.")


def export(results: Path, folder: Path) -> None:
    """Copies each results.json, less what is large or names the images."""
    for path in sorted(results.glob("*/results.json")):
        found = json.loads(path.read_bytes())
        del found["confusion"], found["mistakes"]
        found.get("copies", {}).pop("examples", None)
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


def write_photos(folder: Path, classes: int, count: int, size=(500, 375), seed: int = 0) -> Path:
    """Writes class folders of distinct JPEGs: a smooth pattern for each class, under noise."""
    for label in range(classes):
        (folder / f"{label:04}").mkdir(parents=True)
        pattern = np.random.default_rng(label).uniform(0, 255, (12, 16, 3))
        rng = np.random.default_rng([seed, label])
        for index in range(count):
            pixels = rng.normal(pattern, 60).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).resize(size).save(
                folder / f"{label:04}/{index:05}.jpg", quality=90
            )
    return folder


def run_process(*arguments: object, **environment: object) -> tuple[str, float, float]:
    """Runs Python. Returns its output, its seconds, and its peak memory in GB."""
    command, start = [sys.executable, *map(str, arguments)], time.perf_counter()
    variables = {**os.environ, **{name: str(value) for name, value in environment.items()}}
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as process:
        try:
            output = process.stdout.read()
        except BaseException:
            process.kill()
            raise
        _, status, usage = os.wait4(process.pid, 0)  # The one way to get a child's own peak.
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    unit = 1 if sys.platform == "darwin" else 1024
    return output, time.perf_counter() - start, usage.ru_maxrss * unit / 1e9
