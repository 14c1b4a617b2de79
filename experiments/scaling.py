"""Times the commands and the Python class on jobs of many shapes, each a whole process.

python experiments/scaling.py

The jobs run in order and share their caches, which start empty.
"""

import contextlib
import dataclasses
import shutil
import tempfile
from pathlib import Path

from common import run_process, write_photos

from sbmtl_jax.reports.markdown import table
from sbmtl_jax.runtime.model_file import load_model, save_model

IN_PYTHON = """
import pathlib, sys, time, sbmtl_jax
from sbmtl_jax.runtime.devices import Compiled
for folder in sys.argv[1:]:
    paths = sorted(pathlib.Path(folder).glob("*/*"))
    labels, start, before = [p.parent.name for p in paths], time.perf_counter(), Compiled.count
    sbmtl_jax.FewShotClassifier("small").fit(paths, labels).predict(paths[:10])
    print(f"{folder} {time.perf_counter() - start:.1f} s, {Compiled.count - before} compiled")
"""


def subset(name: str, shots: list[int]) -> None:
    """Copies the first images of the first classes."""
    for folder, count in zip(sorted(Path("photos").iterdir()), shots, strict=False):
        Path(name, folder.name).mkdir(parents=True)
        for path in sorted(folder.iterdir())[:count]:
            shutil.copy(path, Path(name, folder.name))


def main() -> None:
    write_photos(Path("photos"), classes=1000, count=10, size=(256, 192))
    write_photos(Path("thousand"), classes=10, count=100, size=(256, 192), seed=1)
    shapes = {"five": [5] * 5, "two": [1] * 2, "unequal": [10, 1, 3, 7], "hundred": [1] * 100}
    for name, shots in (shapes | {"many": [10] * 250, "ten": [1] * 10}).items():
        subset(name, shots)
    # The views of `base` are as wide at any image size, so this needs its memory and not its time.
    base = load_model("base")
    save_model(base._replace(pipeline=dataclasses.replace(base.pipeline, image_size=28)), "base28")

    small, saved = "predict --model=small --query=ten", "predict --classifier=saved"
    fast = "evaluate --data=many --model=fast --queries=5 --episodes=50"
    jobs = {
        "`--help`": "--help",
        "fit 5 classes × 5, cold": "fit --model=small --support=five --out=saved",
        "the same, warm": "fit --model=small --support=five --out=saved",
        "label 1 image, saved classifier": f"{saved} --query=photos/0999/00000.jpg",
        "label 1,000 new images": f"{saved} --query=thousand",
        "label 10,000 new images": f"{saved} --query=photos",
        "the same, cached and `--transductive`": f"{saved} --query=photos --transductive",
        "2 classes × 1, 10 queries": f"{small} --support=two",
        "shots 10, 1, 3 and 7, 10 queries": f"{small} --support=unequal",
        "100 classes × 1, 10 queries": f"{small} --support=hundred",
        "250 classes × 10, cached": f"{small} --support=many",
        "1,000 classes × 10, `base` at 28 px": "fit --model=base28 --support=photos --out=limits",
        "evaluate 2-way 1-shot at 160 px": f"{fast} --ways=2 --shots=1 --image_size=160",
        "evaluate 100-way 5-shot": f"{fast} --ways=100",
    }
    print(table(["job", "seconds", "peak GB"], []))
    for title, command in jobs.items():
        _, seconds, peak = run_process("-m", "sbmtl_jax", *command.split(), SBMTL_CACHE="cache")
        print(f"| {title} | {seconds:.1f} | {peak:.2f} |", flush=True)
    print(
        "\nIn one Python process:\n", run_process("-c", IN_PYTHON, *shapes, SBMTL_CACHE="cache")[0]
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        main()
