"""Settings of the whole process, which a command may change and a library may not."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """Call it before any thread starts, for work that repeats a few shapes.

    XLA allocates its scratch memory in each call, and glibc maps anything so large afresh. Faulting
    those pages in takes up to a fifth of a training step.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_ARENA_MAX, 1), (_MMAP_MAX, 0), (_TRIM_THRESHOLD, -1)):
            ctypes.CDLL(None).mallopt(option, value)
