"""Trunk outputs under stored statistics: computed once an image, and kept on disk."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

from sbmtl_jax.data.frames import Frames
from sbmtl_jax.errors import InputError
from sbmtl_jax.files import cache_folder, checksum, replacing
from sbmtl_jax.method.parts import Encoder
from sbmtl_jax.method.pipeline import Model, run_encoder
from sbmtl_jax.progress import progress
from sbmtl_jax.runtime import code, devices
from sbmtl_jax.runtime.descriptions import weights_fingerprint
from sbmtl_jax.threads import DECODERS, chunked, map_ahead
from sbmtl_jax.types import Embedding

_DEFAULT_GIGABYTES = 5
_OUR_FILE = re.compile(r"[0-9a-f]{16,32}|\.[0-9a-f]{32}\.tmp")
Entry = dict[str, np.ndarray]


class DiskCache:
    """One file an entry, each written atomically. The least recently used go first.

    Anything that goes wrong is a miss, so runs may share it and users may delete it at any time.
    An entry starts with a checksum of its key and its content.
    """

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder, limit
        self._until_pruning = 0
        self._lock = threading.Lock()

    def get(self, key: str) -> Entry | None:
        path = self.folder / key[:2] / key
        try:
            entry = path.read_bytes() if self.limit else b""
            content = entry[4:]
            if entry[:4] != checksum(key, content):
                return None
            os.utime(path)
        except OSError:
            return None
        return safetensors.numpy.load(content)

    def put(self, key: str, row: Entry) -> None:
        # safetensors writes the memory as it lies, so a transposed array must be copied first.
        content = safetensors.numpy.save({k: np.asarray(x, order="C") for k, x in row.items()})
        content = checksum(key, content) + content
        if len(content) > self.limit // 10:
            return
        with self._lock:
            if len(content) > self._until_pruning:
                self._prune()
            self._until_pruning -= len(content)
        path = self.folder / key[:2] / key
        with contextlib.suppress(OSError), replacing(path, durable=False, mode=0o600) as temporary:
            temporary.write_bytes(content)

    def _prune(self) -> None:
        """Makes room for a tenth of the limit, which is what may be written before the next."""
        entries = []
        # The folder might be one of the user's own.
        for path in filter(lambda path: _OUR_FILE.fullmatch(path.name), self.folder.glob("*/*")):
            with contextlib.suppress(OSError):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        self._until_pruning = self.limit // 10
        excess = sum(size for _, size, _ in entries) + self._until_pruning - self.limit
        for _, size, path in sorted(entries):
            if excess <= 0:
                break
            excess -= size
            with contextlib.suppress(OSError):
                path.unlink()


def disk_cache() -> DiskCache:
    value = os.environ.get("SBMTL_CACHE_GB", _DEFAULT_GIGABYTES)
    try:
        limit = max(0, int(float(value) * 1e9))
    except (ValueError, OverflowError):
        raise InputError(f"SBMTL_CACHE_GB is {value!r}; set it to a number, or to 0.") from None
    folder = cache_folder("features")
    return DiskCache(folder, limit) if folder else DiskCache(Path(), 0)


def _embed(encoder: Encoder, size: int, variables: dict, frames: jax.Array) -> dict:
    statistics = variables.get("statistics", {})
    return run_encoder(encoder, variables["params"], statistics, frames, size)[0]


class Embedder:
    """Embeds images by their digests, through a memory of `memory_bytes` and the disk cache."""

    def __init__(self, model: Model, memory_bytes: int = 0) -> None:
        self.pipeline, self.precision = model.pipeline, model.pipeline.precision
        # Always a full chunk, so that an image's output does not depend on how many came with it.
        self.chunk = (2 if devices.on_cpu() else 128) * jax.local_device_count()
        self.task = max(8, 2 * self.chunk)  # The images that a thread takes at a time.
        self.workers = devices.streams(2**27) if devices.on_cpu() else DECODERS
        self._disk = disk_cache()
        self._memory: dict[tuple, Entry] = {}
        self._free_bytes = memory_bytes
        self._lock = threading.Lock()
        self._variables = {
            e.name: model.weights["encoders"][e.name] for e in self.pipeline.encoders
        }
        self._on_device: dict[str, dict] = {}
        self._prefixes = {e.name: self._prefix(e) for e in self.pipeline.encoders}

    def __call__(
        self, digests: Sequence[bytes], load: Callable[[list[int]], np.ndarray], lone: bool = False
    ) -> Embedding:
        """`load` returns the frames at the given positions, and is asked only for cache misses.

        It must raise if a frame no longer has its digest. A `lone` image, which is all of a job,
        is worth a program of its own on a CPU, where one image and two take the same forms.
        """
        places = {digest: i for i, digest in enumerate(digests)}  # Padding repeats images.
        rows = {
            e.name: {digest: self._recall(e.name, digest) for digest in places}
            for e in self.pipeline.encoders
        }
        missing = [digest for digest in places if any(r[digest] is None for r in rows.values())]
        for chunk in chunked(missing, self.chunk):
            frames = load([places[digest] for digest in chunk])
            size = jax.local_device_count() if lone and devices.on_cpu() else self.chunk
            frames = np.resize(frames, (size, *frames.shape[1:]))
            for encoder in self.pipeline.encoders:
                if all(rows[encoder.name][digest] is not None for digest in chunk):
                    continue
                outputs = self._compute(encoder, frames)
                for offset, digest in enumerate(chunk):
                    row = {name: x[offset].copy() for name, x in outputs.items()}
                    self._disk.put(self._key(encoder.name, digest), row)
                    rows[encoder.name][digest] = self._remember(encoder.name, digest, row)
        return {name: _stack_rows([found[x] for x in digests]) for name, found in rows.items()}

    def embed_indices(self, frames: Frames, indices: Sequence[int]) -> Embedding:
        """Embeds images of a set that has been checked."""
        digests = list(map(frames.digest, indices))
        return self(digests, lambda at: frames.load(indices[i] for i in at))

    def embed_many(self, frames: Frames, indices: Sequence[int]) -> Iterator[Embedding]:
        """`embed_indices` in chunks, on threads, with progress."""
        embed = functools.partial(self.embed_indices, frames)
        with progress("embedding images", len(indices)) as advance:
            for chunk in map_ahead(embed, chunked(indices, self.task), self.workers):
                advance(len(jax.tree.leaves(chunk)[0]))
                yield chunk

    def _compute(self, encoder: Encoder, frames: np.ndarray) -> Entry:
        with self._lock:
            if encoder.name not in self._on_device:
                variables = self._variables[encoder.name]
                params = encoder.for_inference(variables["params"])
                self._on_device[encoder.name] = devices.replicate(variables | {"params": params})
        static = (encoder, self.pipeline.image_size)
        shares = devices.shard(frames.reshape(jax.local_device_count(), -1, *frames.shape[1:]))
        outputs = devices.over_episodes(_embed, static, self.precision)(
            self._on_device[encoder.name], shares
        )
        return {
            name: np.asarray(x).reshape(len(frames), *x.shape[2:]) for name, x in outputs.items()
        }

    def _prefix(self, encoder: Encoder) -> bytes:
        settings = dataclasses.replace(
            encoder, name="", source=None, frozen=False, pretraining=None
        )
        weights = weights_fingerprint(self._variables[encoder.name])
        size, side = self.pipeline.image_size, self.pipeline.frame_size
        frames = jax.ShapeDtypeStruct((self.chunk, side, side, 3), np.uint8)
        own = code.of_own_parts(_embed, (encoder, size), self._variables[encoder.name], frames)
        how = (size, jax.default_backend(), code.of_built_in_parts(), own)
        return repr((settings, weights, *how)).encode()

    def _key(self, name: str, digest: bytes) -> str:
        return hashlib.sha256(self._prefixes[name] + digest).hexdigest()[:32]

    def _recall(self, name: str, digest: bytes) -> Entry | None:
        if (row := self._memory.get((name, digest))) is not None:
            return row
        row = self._disk.get(self._key(name, digest))
        return row and self._remember(name, digest, row)

    def _remember(self, name: str, digest: bytes, row: Entry) -> Entry:
        # Episodes draw images uniformly, so keeping the first that fit is as good as any policy.
        with self._lock:
            if self._free_bytes > 0:
                self._memory[name, digest] = row
                self._free_bytes -= sum(x.nbytes for x in row.values())
        return row


def _stack_rows(rows: list) -> dict:
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}
