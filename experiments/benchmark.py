"""Times sbmtl against the fastest of PyTorch and ONNX Runtime. It needs no network or data.

python experiments/benchmark.py

Each side of each row runs in a process of its own, with an empty compilation cache and the same
allocator.
"""

import json
import signal
import subprocess
import tempfile
from pathlib import Path

from absl import app, flags
from common import EXPORT, run_process, write_photos
from performance.jobs import ROWS

from sbmtl_jax import files
from sbmtl_jax.reports.markdown import table

CHOSEN = flags.DEFINE_list("rows", list(ROWS), "The rows to run.")
BATCH_SIZES = flags.DEFINE_list("batch_sizes", [], "Also time the first row at these vmap sizes.")
COMPILE = flags.DEFINE_boolean("torch_compile", True, "Also try torch.compile, where a row has it.")
SECONDS = flags.DEFINE_integer("seconds", 0, "Stop after this long, with the rows done so far.")
HERE = Path(__file__).resolve().parent
# What `sbmtl train` and `evaluate` ask of glibc for themselves.
ALLOCATOR = {"MALLOC_ARENA_MAX": 1, "MALLOC_MMAP_MAX_": 0, "MALLOC_TRIM_THRESHOLD_": 10**11}
HEADER = [
    "row",
    "sbmtl, s",
    "fastest rival, s",
    "ratio",
    "other ratios",
    "share of peak",
    "compile, s",
    "peak GB",
]


def measure(side: str, scratch: Path, *arguments: str) -> dict:
    with tempfile.TemporaryDirectory() as cache:
        command = ("-m", f"performance.{side}", scratch, *arguments)
        output, _, peak = run_process(*command, SBMTL_CACHE=cache, PYTHONPATH=HERE, **ALLOCATOR)
    return {"peak_gb": peak, **json.loads(output.splitlines()[-1])}


def measure_row(name: str, scratch: Path, device: str) -> dict:
    ours = measure("ours", scratch, name)
    for rival in ROWS[name].rivals:
        on_a_cpu = "CPU" in device
        if (rival != "compiled" or COMPILE.value) and not (rival == "vmap" and on_a_cpu):
            try:
                theirs = measure("rivals", scratch, name, rival)
            except subprocess.CalledProcessError:  # Such as torch.compile with no C++ compiler.
                ours.setdefault("failed", []).append(rival)
                continue
            ours.setdefault("rivals", {})[rival] = theirs["seconds"]
            ours.setdefault("flops", theirs["flops"])
    return ours


def cells(name: str, result: dict, peak_rate: float) -> list:
    seconds, rivals = result["seconds"], result.get("rivals", {})
    first, *others = sorted(rivals.items(), key=lambda rival: rival[1]) or [None]
    return [
        ROWS[name].title,
        f"{seconds:.3g}",
        f"{first[1]:.3g} ({first[0]})" if first else "",
        f"**{first[1] / seconds:.2f}**" if first else "",
        ", ".join(
            [f"{time / seconds:.2f} ({rival})" for rival, time in others]
            + [f"FAILED ({rival})" for rival in result.get("failed", ())]
        ),
        f"{result['flops'] / seconds / peak_rate:.0%}" if result.get("flops") else "",
        f"{result['compile']:.0f}" if "compile" in result else "",
        f"{result['peak_gb']:.1f}",
    ]


def fill(results: dict, scratch: Path) -> None:
    write_photos(scratch / "photos", classes=5, count=70)
    results |= measure("ours", scratch, "matrix_product")
    print(f"{results['device']}; matrix products at {results['rate'] / 1e9:.0f} GFLOP/s\n")
    for size in BATCH_SIZES.value:
        found = results[f"batch_{size}"] = measure("ours", scratch, CHOSEN.value[0], size)
        print(f"{size} at once: {1 / found['seconds']:.3g} episodes a second\n", flush=True)
    print(table(HEADER, []))
    for name in CHOSEN.value:
        results[name] = measure_row(name, scratch, results["device"])
        line, _ = table(cells(name, results[name], results["rate"]), []).splitlines()
        print(line, flush=True)


def main(_: list[str]) -> None:
    results: dict = {}
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(SECONDS.value)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            fill(results, Path(scratch))
        except KeyboardInterrupt:
            print("\nStopped before", ", ".join(row for row in CHOSEN.value if row not in results))
    if EXPORT.value:
        files.write_json(Path(EXPORT.value) / "benchmark.json", results)


if __name__ == "__main__":
    app.run(main)
