"""Where `jit`, `vmap` and sharding are applied to code that is written for one episode."""

import contextlib
import functools
import itertools
import math
import re
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import threadpoolctl
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sbmtl_jax.files import cache_folder, recorded
from sbmtl_jax.forks import refuse_forked_worker
from sbmtl_jax.nets.precision import FULL, MIXED
from sbmtl_jax.threads import CORES, chunked, map_ahead

_AXIS = "episodes"
_EVERYWHERE, _SPLIT = PartitionSpec(), PartitionSpec(_AXIS)
# By default XLA fuses a reduction into the convolution before it, which can be 30 times slower.
_CPU_OPTIONS = {
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
    ),
    "xla_cpu_prefer_vector_width": 512,
    "xla_llvm_disable_expensive_passes": True,  # A seventh less to compile, and no slower.
    # It needs about half the scratch memory, whose pages each call must fault in anew.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # This pass drops `optimization_barrier` before fusion, which then recomputes what it guards.
    "xla_disable_hlo_passes": "cse_barrier_expander",
}
# So that a run resumes to the same weights. It leaves autotuning on.
_GPU_OPTIONS = {"xla_gpu_exclude_nondeterministic_ops": True}
_OPTIONS: dict[str, dict] = {"cpu": _CPU_OPTIONS, "gpu": _GPU_OPTIONS}
_CPU_RESIDENT_BYTES = 2**30


@functools.cache
def keep_compilations() -> None:
    """Turns on JAX's persistent compilation cache, unless the program has set up its own."""
    # Only the first of several processes would have entries. It would then skip compiling, while
    # the others waited for its share of the autotuning.
    if jax.config.values["jax_compilation_cache_dir"] or jax.process_count() > 1:
        return
    if folder := cache_folder("compiled"):
        # XLA's own caches, which JAX would keep beside it, make a full disk fatal.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
        # A full disk leaves an entry without its time, over which JAX would trip in every run.
        for entry in folder.glob("*-cache"):
            if not entry.with_name(entry.name.removesuffix("cache") + "atime").exists():
                entry.unlink(missing_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", 2**30)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def is_first_process() -> bool:
    return jax.process_index() == 0


def resolve_precision(precision: str, out: Path | None = None) -> str:
    """For `auto`, that of the run in `out` if there is one, or else the fastest here."""
    if precision != "auto":
        return precision
    return (out and recorded(out).get("precision")) or (MIXED if has_bfloat16() else FULL)


@functools.cache
def has_bfloat16() -> bool:
    """Whether the device multiplies it in hardware. Any other widens it, and is no faster."""
    refuse_forked_worker()
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        listing = Path("/proc/cpuinfo")
        return listing.exists() and bool(re.search("avx512_bf16|amx_bf16", listing.read_text()))
    # NVIDIA's from Ampere on. A TPU has no such number, and AMD's is a name.
    version = re.fullmatch(r"(\d+)\.\d+", getattr(device, "compute_capability", ""))
    return not version or int(version[1]) >= 8


def streams(episode_bytes: int) -> int:
    """How many threads should run computations at once.

    On a CPU, independent computations use the cores better than one that is split across them.
    """
    return max(1, min(CORES, 8, 8 * 2**30 // episode_bytes)) if on_cpu() else 2


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """After each of an episode's small solves, LAPACK's threads would spin on XLA's cores."""
    import scipy.linalg  # noqa: F401  JAX's LAPACK, which must be loaded to be limited.

    with threadpoolctl.threadpool_limits(1, "blas"):
        yield


def _memory() -> int | None:
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def episodes_at_once(episode_bytes: int) -> int:
    """How many episodes one device should take through `vmap`."""
    memory = _memory()
    return 1 if on_cpu() or not memory else int(np.clip(memory // 3 // episode_bytes, 1, 64))


def resident_bytes() -> int:
    """How large a data set may be, to stay on every device."""
    return (_memory() or 4 * _CPU_RESIDENT_BYTES) // 4


def in_rounds(
    function: Callable[[list], Any],
    items: Sequence,
    at_once: int,
    threads: int = 1,
    shrink: bool = True,
) -> Iterator[tuple[list, Any]]:
    """Deals items to every device of every process, up to `at_once` each a round.

    `function` takes this process's items, and returns arrays with one row for each. Every process
    gets each round's items with all their rows. If it may `shrink`, few items make a small round.
    """
    needed = max(1, math.ceil(len(items) / jax.device_count()))
    size = (min(at_once, needed) if shrink else at_once) * jax.device_count()
    rounds, share = list(chunked(items, size)), size // jax.process_count()

    def run(round_: list) -> Any:
        # A short last round is filled with repeats, whose results are dropped.
        mine = range(jax.process_index() * share, (jax.process_index() + 1) * share)
        return jax.device_get(function([round_[i % len(round_)] for i in mine]))

    with one_blas_thread():
        # The first runs alone, so that compilation time is known exactly.
        results = itertools.chain(map(run, rounds[:1]), map_ahead(run, rounds[1:], threads))
        for round_, result in zip(rounds, results, strict=True):
            yield round_, _first_rows(gather(result), len(round_))


def _first_rows(by_process: Any, count: int) -> Any:
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], by_process)


def gather(tree: Any) -> Any:
    """Stacks what each process holds, along a new first axis."""
    if jax.process_count() == 1:
        return jax.tree.map(lambda x: np.asarray(x)[None], tree)
    return multihost_utils.process_allgather(tree)


@functools.cache
def _mesh(local: bool) -> Mesh:
    return Mesh(np.array(jax.local_devices() if local else jax.devices()), (_AXIS,))


def replicate(tree: Any, local: bool = True) -> Any:
    """Copies a tree to every device of this process, or of all processes."""
    refuse_forked_worker()
    sharding = NamedSharding(_mesh(local), _EVERYWHERE)
    return jax.tree.map(
        lambda x: (
            x
            if getattr(x, "sharding", None) == sharding
            else jax.make_array_from_process_local_data(sharding, np.asarray(x))
        ),
        tree,
    )


def shard(tree: Any, local: bool = True) -> Any:
    """Splits this process's episodes, along the first axis, among its devices."""
    if jax.device_count() == 1:
        return tree  # A compiled call takes NumPy's arrays faster than Python can place them.
    sharding = NamedSharding(_mesh(local), _SPLIT)
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), tree)


def stack(trees: list) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


class Compiled:
    """A jitted function that many threads may call, and that counts its compilation time."""

    seconds = 0.0
    count = 0

    def __init__(
        self,
        function: Callable,
        precision: str = "float32",
        platform: str | None = None,
        **jit_options: Any,
    ) -> None:
        refuse_forked_worker()
        keep_compilations()
        # For the products that no part rounds. By default an accelerator may use its tensor cores.
        self._precision = {MIXED: "default", FULL: "highest"}[precision]
        options = _OPTIONS.get(platform or jax.default_backend())
        self._jitted = jax.jit(function, compiler_options=options, **jit_options)
        self._executables: dict[Hashable, Callable] = {}
        self._lock = threading.Lock()

    def lower(self, *args: Any) -> jax.stages.Lowered:
        with jax.default_matmul_precision(self._precision):
            return self._jitted.lower(*args)

    def __call__(self, *args: Any) -> Any:
        refuse_forked_worker()
        leaves, structure = jax.tree.flatten(args)
        signature = (structure, *((x.shape, x.dtype) for x in leaves))
        with self._lock:
            if signature not in self._executables:
                jax.block_until_ready(args)  # Or earlier work would be counted as compilation.
                start = time.perf_counter()
                self._executables[signature] = self.lower(*args).compile()
                Compiled.seconds += time.perf_counter() - start
                Compiled.count += 1
        return self._executables[signature](*args)


@functools.lru_cache(maxsize=256)
def compiled(function: Callable, static: tuple, precision: str) -> Compiled:
    """`function(*static, ...)` on one device."""
    return Compiled(functools.partial(function, *static), precision)


@functools.lru_cache(maxsize=256)
def over_episodes(function: Callable, static: tuple, precision: str) -> Compiled:
    """`function(*static, shared, *episode)`, for a batch of episodes on this process's devices."""

    def batch(shared: Any, episodes: tuple) -> Any:
        return for_each(lambda episode: function(*static, shared, *episode), episodes)

    split = _shard_map(batch, _mesh(local=True), (_EVERYWHERE, _SPLIT), _SPLIT)
    return Compiled(lambda shared, *episodes: split(shared, episodes), precision)


def forget_programs() -> None:
    compiled.cache_clear()
    over_episodes.cache_clear()


def over_all_devices(function: Callable, precision: str) -> Compiled:
    """`function(state, shared, episodes)` on each device of every process, with its own episodes.

    It may call `sum_over_devices`, and must return the same on all. The state is donated.
    """
    specs = (_EVERYWHERE, _EVERYWHERE, _SPLIT)
    return Compiled(
        _shard_map(function, _mesh(False), specs, _EVERYWHERE), precision, donate_argnums=0
    )


def sum_over_devices(tree: Any) -> Any:
    return jax.lax.psum(tree, _AXIS)


def for_each(function: Callable, episodes: Any) -> Any:
    """`vmap` over the first axis."""
    if len(jax.tree.leaves(episodes)[0]) > 1:
        return jax.vmap(function)(episodes)
    # An axis of one slows tracing, and XLA copies arrays to move it into and out of loops.
    return jax.tree.map(lambda x: x[None], function(jax.tree.map(lambda x: x[0], episodes)))


def _shard_map(
    function: Callable, mesh: Mesh, in_specs: tuple, out_specs: PartitionSpec
) -> Callable:
    # With check_vma on, the gradient of replicated parameters is summed across devices inside the
    # inner loop, which mixes episodes silently. With it off, only our own psum crosses devices.
    return jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )
