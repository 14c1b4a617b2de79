"""Compiles for an NVIDIA card that is not here. Nothing runs, so nothing is timed."""

import contextlib
import functools
import os
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest
from jax._src import xla_bridge
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sbmtl_jax.runtime import devices

# The folder into which `make accelerators` unpacks JAX's CUDA plugin and NVIDIA's assembler.
WHEELS = os.environ.get("SBMTL_CUDA_WHEELS")


class Card(NamedTuple):
    capability: tuple[int, int]
    cores: int
    threads_a_core: int
    shared_kib: int
    gigabytes: int


CARDS = {"H100": Card((9, 0), 132, 2048, 227, 80), "T4": Card((7, 5), 40, 1024, 64, 16)}


def _description(name):
    (major, minor), cores, threads, shared, gigabytes = CARDS[name]
    return f"""
    gpu_device_info {{
      cuda_compute_capability {{ major: {major} minor: {minor} }}
      core_count: {cores} fpus_per_core: 64 clock_rate_ghz: 1.5
      threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: {threads}
      block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
      shared_memory_per_block: 49152 shared_memory_per_block_optin: {shared * 1024}
      shared_memory_per_core: {shared * 1024} l2_cache_size: 4194304
      registers_per_core_limit: 65536 registers_per_block_limit: 65536
      device_memory_size: {gigabytes * 2**30} memory_bandwidth: {gigabytes * 3 * 10**10}
    }}
    platform_name: "CUDA" device_description_str: "{name}"
    dnn_version_info {{ major: 9 minor: 10 }} runtime_version {{ major: 12 minor: 9 }}
    """


@functools.cache
def _load_plugin():
    library = Path(WHEELS, "jax_plugins/xla_cuda12/xla_cuda_plugin.so")
    jax.devices()  # First, so that the CPU is the only backend that starts.
    plugin = xla_bridge.register_plugin("cuda", library_path=str(library))
    sys.path.append(WHEELS)
    from jax_cuda12_plugin import _solver, cuda_plugin_extension

    for name, handler in _solver.registrations().items():
        cuda_plugin_extension.register_custom_call_target(plugin, name, handler, "CUDA", 1)


@functools.cache
def _mesh(name):
    _load_plugin()
    topology = topologies.get_topology_desc(
        name, "cuda", target_config=_description(name), topology="1x1x1"
    )
    return Mesh(np.array(topology.devices), ("episodes",))


class Program(NamedTuple):
    """Before and after XLA's passes, and the bytes that it needs beside its arguments."""

    lowered: str
    compiled: str
    scratch: int


@contextlib.contextmanager
def compiling_for(name):
    """Within it, the package compiles each program for the card, and gets ones for its results."""
    mesh, programs = _mesh(name), []

    def call(self, *arguments):
        everywhere = NamedSharding(mesh, PartitionSpec())
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere), arguments
        )
        if (key := (id(self), str(shapes))) not in seen:
            seen[key] = lowered = self.lower(*shapes)
            compiled = lowered.compile()
            memory = compiled.memory_analysis()
            made = memory.output_size_in_bytes - memory.alias_size_in_bytes
            scratch = memory.temp_size_in_bytes + made
            programs.append(Program(lowered.as_text(), compiled.as_text(), scratch))
        return jax.tree.map(lambda x: np.ones(x.shape, x.dtype), seen[key].out_info)

    seen = {}
    options = devices._GPU_OPTIONS | {"xla_gpu_cuda_data_dir": f"{WHEELS}/nvidia/cuda_nvcc"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SBMTL_CACHE_GB", "0")
        patch.setattr(devices.Compiled, "__call__", call)
        patch.setattr(devices, "_OPTIONS", {"cpu": options})
        patch.setattr(devices, "_mesh", lambda local: mesh)
        patch.setattr(devices, "replicate", lambda tree, local=True: tree)
        patch.setattr(devices, "on_cpu", lambda: False)
        patch.setattr(devices, "_memory", lambda: CARDS[name].gigabytes * 2**30 * 3 // 4)
        devices.forget_programs()
        yield programs
    devices.forget_programs()
