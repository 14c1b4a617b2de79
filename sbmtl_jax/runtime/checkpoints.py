"""Orbax checkpoints of a replicated state, which resume on any number of devices."""

from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        self._manager = ocp.CheckpointManager(folder.resolve(), options=options)

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, *_: object) -> None:
        self._manager.close()

    def save(self, step: int, state: Any) -> None:
        self._manager.save(step, args=ocp.args.StandardSave(state), force=True)

    def restore(self, state: Any) -> tuple[int, Any]:
        """Returns the last step and its state, placed as `state` is; or 0 and `state` itself."""
        step = self._manager.latest_step()
        if step is None:
            return 0, state
        target = jax.tree.map(ocp.utils.to_shape_dtype_struct, state)
        return step, self._manager.restore(step, args=ocp.args.StandardRestore(target))
