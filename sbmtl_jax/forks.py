"""JAX's threads do not survive a fork, so a forked worker would wait on them for ever."""

import os
import sys

from sbmtl_jax.errors import InputError

_forked_with_jax_running = False


def _after_fork() -> None:
    global _forked_with_jax_running
    # JAX has no public way to ask this, and asking for its devices would start it.
    backends = getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None)
    _forked_with_jax_running = bool(backends)


def refuse_forked_worker() -> None:
    if _forked_with_jax_running:
        raise InputError(
            "This process was forked after JAX had started, and would hang; start workers with "
            'multiprocessing.get_context("spawn"), or fit and load only inside them.'
        )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
