"""Where `jit`, `vmap` and sharding are applied to code that is written for one episode."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import threadpoolctl
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sbmtl_jax.errors import InputError
from sbmtl_jax.files import cache_folder
from sbmtl_jax.forks import refuse_forked_worker
from sbmtl_jax.threads import CORES

_AXIS = "episodes"
_EVERYWHERE, _SPLIT = PartitionSpec(), PartitionSpec(_AXIS)
# By default XLA fuses a reduction into the convolution before it, which can be 30 times slower.
_CPU_OPTIONS = {
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
    ),
    "xla_cpu_prefer_vector_width": 512,
    # It needs about half the scratch memory, whose pages each call must fault in anew.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # This pass drops `optimization_barrier` before fusion, which then recomputes what it guards.
    "xla_disable_hlo_passes": "cse_barrier_expander",
}


def join_processes() -> None:
    """Starts `jax.distributed` if the environment says that this is one process of several."""
    environment = os.environ
    if "JAX_NUM_PROCESSES" in environment:
        for name in ("JAX_PROCESS_ID", "JAX_COORDINATOR_ADDRESS"):
            if name not in environment:
                raise InputError(
                    f"JAX_NUM_PROCESSES is set and {name} is not; set both or neither."
                )
        jax.distributed.initialize(
            num_processes=int(environment["JAX_NUM_PROCESSES"]),
            process_id=int(environment["JAX_PROCESS_ID"]),
        )
    elif "," in environment.get("TPU_WORKER_HOSTNAMES", "") or any(
        int(environment.get(name, 1)) > 1
        for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")
    ):
        jax.distributed.initialize()


@functools.cache
def keep_compilations() -> None:
    """Turns on JAX's persistent compilation cache, unless the program has set up its own."""
    # Without a cache a run is only slower.
    if jax.config.values["jax_compilation_cache_dir"] is None and (
        folder := cache_folder("compiled")
    ):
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


def resolve_precision(precision: str) -> str:
    return precision if precision != "auto" else "float32" if on_cpu() else "bfloat16"


def streams(episode_bytes: int) -> int:
    """How many threads should run computations at once.

    On a CPU, independent computations use the cores better than one that is split across them.
    """
    return max(1, min(CORES, 8, 4 * 2**30 // episode_bytes)) if on_cpu() else 2


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """After each of an episode's small solves, LAPACK's threads would spin on XLA's cores."""
    import scipy.linalg  # noqa: F401  JAX's LAPACK, which must be loaded to be limited.

    with threadpoolctl.threadpool_limits(1, "blas"):
        yield


def episodes_at_once(episode_bytes: int) -> int:
    """How many episodes one device should take through `vmap`."""
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return 1 if on_cpu() or not memory else int(np.clip(memory // 3 // episode_bytes, 1, 64))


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

    def __init__(self, function: Callable, precision: str = "float32", **jit_options: Any) -> None:
        keep_compilations()
        self._precision = {"bfloat16": "BF16_BF16_F32", "float32": "highest"}[precision]
        self._jitted = jax.jit(
            function, compiler_options=_CPU_OPTIONS if on_cpu() else None, **jit_options
        )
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
        return _vmap(lambda episode: function(*static, shared, *episode), episodes)

    split = _shard_map(batch, _mesh(local=True), _SPLIT)
    return Compiled(lambda shared, *episodes: split(shared, episodes), precision)


def forget_programs() -> None:
    compiled.cache_clear()
    over_episodes.cache_clear()


def weighted_gradient(loss: Callable, precision: str) -> Compiled:
    """Differentiates `loss(params, rest, episode) -> (loss, extras)` over all devices' episodes.

    The result takes `(params, rest), (episodes, shares)` and returns the gradient and
    `(loss, extras)`, each summed over the episodes in proportion to `shares`.
    """

    def on_one_device(shared: tuple, batch: tuple) -> Any:
        (params, rest), (episodes, shares) = shared, batch

        def total(params: Any) -> tuple[jax.Array, Any]:
            outputs = _vmap(functools.partial(loss, params, rest), episodes)
            sums = jax.tree.map(lambda x: jnp.tensordot(shares, x, 1, precision="highest"), outputs)
            return sums[0], sums

        return jax.lax.psum(jax.grad(total, has_aux=True)(params), _AXIS)

    return Compiled(_shard_map(on_one_device, _mesh(local=False), _EVERYWHERE), precision)


def _vmap(function: Callable, episodes: Any) -> Any:
    if len(jax.tree.leaves(episodes)[0]) > 1:
        return jax.vmap(function)(episodes)
    # An axis of one slows tracing, and XLA copies arrays to move it into and out of loops.
    return jax.tree.map(lambda x: x[None], function(jax.tree.map(lambda x: x[0], episodes)))


def _shard_map(function: Callable, mesh: Mesh, out_specs: PartitionSpec) -> Callable:
    # With check_vma on, the gradient of replicated parameters is summed across devices inside the
    # inner loop, which mixes episodes silently. With it off, only our own psum crosses devices.
    return jax.shard_map(
        function, mesh=mesh, in_specs=(_EVERYWHERE, _SPLIT), out_specs=out_specs, check_vma=False
    )
