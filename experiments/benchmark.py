"""Times sbmtl against the fastest of PyTorch and ONNX Runtime. It needs no network or data.

python experiments/benchmark.py

Each side of each row runs in a process of its own, with an empty compilation cache and the same
allocator.
"""

import json
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from absl import app, flags
from common import EXPORT, run_process, write_photos
from performance.jobs import ROWS

from sbmtl_jax import files
from sbmtl_jax.reports.markdown import table
from sbmtl_jax.threads import chunked

CHOSEN = flags.DEFINE_list("rows", list(ROWS), "The rows to run.")
BATCH_SIZES = flags.DEFINE_list("batch_sizes", [], "Also time the first row at these vmap sizes.")
WITHOUT = flags.DEFINE_list("without", [], "Rivals to leave out, such as compiled or onnx.")
TOGETHER = flags.DEFINE_integer(
    "together", 1, "Processes that compile at once; each is timed alone."
)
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
    """Each row has a folder of its own, for the weights that our side leaves."""
    folder = scratch / "_".join(arguments if side == "ours" else arguments[:1])
    folder.mkdir(exist_ok=True)
    if side == "ours":
        (folder / "photos").symlink_to(scratch / "photos")
    shared = {"BENCHMARK_LOCK": scratch / "lock", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with tempfile.TemporaryDirectory() as cache:
        command = ("-m", f"performance.{side}", folder, *arguments)
        try:
            output, _, peak = run_process(
                *command, SBMTL_CACHE=cache, PYTHONPATH=HERE, **shared, **ALLOCATOR
            )
        except subprocess.CalledProcessError:
            if side == "ours":
                raise
            return {}  # Such as torch.compile with no C++ compiler.
    return {"peak_gb": peak, **json.loads(output.splitlines()[-1])}


def measure_all(side: str, scratch: Path, jobs: list[tuple]) -> dict[tuple, dict]:
    found = {}
    for wave in chunked(jobs, TOGETHER.value):
        with ThreadPoolExecutor(len(wave)) as pool:
            found |= zip(
                wave, pool.map(lambda job: measure(side, scratch, *job), wave), strict=True
            )
    return found


def measure_rows(names: list[str], scratch: Path, device: str) -> dict:
    ours = measure_all("ours", scratch, [(name,) for name in names])
    unwanted = [*WITHOUT.value, *(["vmap"] if "CPU" in device else [])]
    pairs = [(n, r) for n in names for r in ROWS[n].rivals if r.split()[0] not in unwanted]
    for (name, rival), theirs in measure_all("rivals", scratch, pairs).items():
        if theirs:
            ours[name,].setdefault("rivals", {})[rival] = theirs["seconds"]
            ours[name,].setdefault("flops", theirs["flops"])
        else:
            ours[name,].setdefault("failed", []).append(rival)
    return {name: ours[name,] for name in names}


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
    sizes = [(CHOSEN.value[0], size) for size in BATCH_SIZES.value]
    by_size = measure_all("ours", scratch, [("matrix_product",), *sizes])
    results |= by_size.pop(("matrix_product",))
    print(f"{results['device']}; matrix products at {results['rate'] / 1e9:.0f} GFLOP/s\n")
    for (_, size), found in by_size.items():
        results[f"batch_{size}"] = found
        print(f"{size} at once: {1 / found['seconds']:.3g} episodes a second\n", flush=True)
    print(table(HEADER, []))
    for names in chunked(CHOSEN.value, TOGETHER.value):
        results |= measure_rows(names, scratch, results["device"])
        for name in names:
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
