"""Gets episodes' images onto the devices: as pixels, or as features that no episode changes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from sbmtl_jax.data.frames import Frames
from sbmtl_jax.progress import progress
from sbmtl_jax.runtime import devices
from sbmtl_jax.runtime.cache import Embedder


class Feed(NamedTuple):
    """A set that fits lies whole on each device, and is gathered there. The rest is sent.

    Attributes:
        send: on the host, from image indices to what a device needs: their places, or their rows.
        table: the rows that lie on the devices, or None.
    """

    send: Callable[[np.ndarray], Any]
    table: Any = None


def receive(table: Any, sent: Any) -> Any:
    """On a device, the rows for what `Feed.send` gave."""
    if isinstance(table, tuple):
        return tuple(map(receive, table, sent))
    return sent if table is None else jax.tree.map(lambda rows: rows[sent], table)


def both(first: Feed, second: Feed) -> Feed:
    """It sends and receives pairs."""
    return Feed(lambda at: (first.send(at[0]), second.send(at[1])), (first.table, second.table))


def of_pixels(frames: Frames, used: Sequence[int], local: bool = True) -> Feed:
    if len(used) * 3 * frames.size**2 > _room():
        return Feed(functools.partial(_rows, frames.load))
    return _resident(frames.load(used), used, local)


def of_features(
    embedder: Embedder, frames: Frames, used: Sequence[int], local: bool = True
) -> Feed:
    """The processes divide the embedding among them, if each can hold the whole result."""
    embed = functools.partial(embedder.embed_indices, frames)
    example = embed(used[:1])
    if len(used) * sum(x.nbytes for x in jax.tree.leaves(example)) > _room():
        return Feed(functools.partial(_rows, embed))
    table = jax.tree.map(lambda x: np.empty((len(used), *x.shape[1:]), x.dtype), example)
    at_once, done = embedder.task // jax.local_device_count(), 0
    with progress("embedding images", len(used)) as advance:
        for images, rows in devices.in_rounds(embed, used, at_once, embedder.workers):
            for whole, part in zip(*map(jax.tree.leaves, (table, rows)), strict=True):
                whole[done : done + len(images)] = part
            done += len(images)
            advance(len(images))
    return _resident(table, used, local)


def _room() -> int:
    """Every process must choose alike."""
    return int(devices.gather(np.array(devices.resident_bytes() // 2**20)).min()) * 2**20


def _resident(table: Any, used: Sequence[int], local: bool) -> Feed:
    places = np.zeros(max(used) + 1, np.int32)
    places[list(used)] = np.arange(len(used))
    return Feed(places.__getitem__, devices.replicate(table, local))


def _rows(load: Callable[[list[int]], Any], indices: np.ndarray) -> Any:
    rows = load(indices.ravel().tolist())
    return jax.tree.map(lambda x: x.reshape(*indices.shape, *x.shape[1:]), rows)
