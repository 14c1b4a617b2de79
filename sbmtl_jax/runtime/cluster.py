"""Joining several processes into one run."""

import os
import re
import signal

import jax
import numpy as np

from sbmtl_jax.errors import InputError
from sbmtl_jax.files import fingerprint
from sbmtl_jax.runtime import devices

_BY_HAND = ("JAX_NUM_PROCESSES", "JAX_PROCESS_ID", "JAX_COORDINATOR_ADDRESS")


def join_processes(distributed: bool = True) -> None:
    """Starts `jax.distributed` if the environment says that this is one process of several."""
    if not distributed or (arguments := _arguments()) is None:
        return
    jax.distributed.initialize(**arguments)
    # Its preemption service, which Orbax needs, has put in a handler that swallows the signal.
    signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
    if "local_device_ids" not in arguments and "JAX_LOCAL_DEVICE_IDS" not in os.environ:
        for vendor in ("cuda", "rocm"):  # Under Slurm or Open MPI, JAX has chosen just one.
            jax.config.update(f"jax_{vendor}_visible_devices", "all")


def require_one_job(identity: dict) -> None:
    """Refuses processes that were joined and have different work, as in a sweep."""
    mine = bytearray.fromhex(fingerprint(identity))
    if len({bytes(theirs) for theirs in devices.gather(np.array(mine))}) > 1:
        raise InputError(
            "The processes of this job have different settings or data; for separate runs, add "
            "--distributed=false."
        )


def _arguments() -> dict | None:
    environment = os.environ
    if "JAX_NUM_PROCESSES" in environment:
        if missing := [name for name in _BY_HAND if name not in environment]:
            raise InputError(f"JAX_NUM_PROCESSES is set and {missing[0]} is not; set all or none.")
        count, place = (int(environment[name]) for name in _BY_HAND[:2])
        return {"num_processes": count, "process_id": place}
    # In `srun --pty`, only the task that has the terminal runs this command.
    if int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_PTY_PORT" not in environment:
        alone = "SLURM_GPUS_PER_TASK" in environment
        return _own_gpus(int(environment["SLURM_LOCALID"]), 1 if alone else _slurm_tasks_here())
    if int(environment.get("OMPI_COMM_WORLD_SIZE", 1)) > 1:
        place, count = (int(environment[f"OMPI_COMM_WORLD_LOCAL_{x}"]) for x in ("RANK", "SIZE"))
        return _own_gpus(place, count)
    if "TPU_WORKER_HOSTNAMES" in environment:
        return {} if "," in environment["TPU_WORKER_HOSTNAMES"] else None
    # JAX sets the first when it finds a TPU. It learns of the other hosts from the VM's metadata.
    on_a_cloud_tpu = "TPU_ML_PLATFORM" in environment and "TPU_SKIP_MDS_QUERY" not in environment
    return {} if on_a_cloud_tpu else None


def _slurm_tasks_here() -> int:
    """Slurm lists them by node, such as `2(x3),1`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "1"))
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return counts[int(os.environ.get("SLURM_NODEID", 0)) % len(counts)]


def _own_gpus(place: int, sharers: int) -> dict:
    """The processes of a node divide the GPUs that they see. One that sees few has its own."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = len(visible.split(",")) if visible else sharers
    if sharers == 1 or count < sharers or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return {}
    each = count // sharers
    return {"local_device_ids": list(range(place * each, (place + 1) * each))}
