"""Random access to the records of a TFDS data set, from any thread, without TensorFlow."""

import importlib.util
import os
import threading
from pathlib import Path
from typing import Any

from sbmtl_jax.errors import InputError

# A TFRecord is its length (8 bytes) and a checksum (4), then the data and another checksum.
_LENGTH, _CHECKSUM = 8, 4


def require_array_record(what: object) -> None:
    if importlib.util.find_spec("array_record") is None:
        raise InputError(
            f"{what} needs the array_record package, which has builds only for Linux and Apple "
            "silicon; install it there (on Windows, under WSL), or use the images unprepared."
        )


def damaged(folder: Path) -> InputError:
    return InputError(f"The data set in {folder} is damaged or incomplete; prepare it again.")


class Records:
    """One split's `tf.train.Example`s, which stay on disk."""

    def __init__(self, builder: Any, split: str) -> None:
        import tensorflow_datasets as tfds
        from tensorflow_datasets.proto import tf_example_pb2

        self._parse = tf_example_pb2.Example.FromString
        self._lock = threading.Lock()
        folder = Path(builder.data_dir)
        kind = builder.info.file_format.value if builder.info.file_format else "tfrecord"
        if kind not in ("array_record", "tfrecord"):
            raise InputError(
                f"{folder} is stored as {kind}; build it with --file_format=array_record."
            )
        shards = [Path(part.filename) for part in builder.info.splits[split].file_instructions]
        for shard in shards:
            if not shard.is_file():
                raise InputError(f"{shard} is missing; copy or prepare the data set again.")
        if kind == "tfrecord":
            self._source: Any = _TFRecords(shards)
        else:
            require_array_record(folder)
            raw = tfds.decode.DeserializeMethod.RAW_BYTES
            self._source = builder.as_data_source(split, deserialize_method=raw)
        if len(self) != builder.info.splits[split].num_examples:
            raise damaged(folder)

    def __len__(self) -> int:
        return len(self._source)

    def features(self, index: int) -> Any:
        """The record's features by name, still encoded."""
        with self._lock:  # ArrayRecord does not promise that threads can share a reader.
            record = self._source[index]
        return self._parse(record).features.feature

    def read(self, index: int, feature: str) -> bytes:
        return self.features(index)[feature].bytes_list.value[0]


class _TFRecords:
    """TFDS's default format, which it reads only through TensorFlow and only in order."""

    def __init__(self, shards: list[Path]) -> None:
        self._places: list[tuple[Path, int, int]] = []
        for shard in shards:
            size = shard.stat().st_size
            with shard.open("rb") as file:
                while header := file.read(_LENGTH + _CHECKSUM):
                    start, length = file.tell(), int.from_bytes(header[:_LENGTH], "little")
                    if start + length + _CHECKSUM > size:
                        raise damaged(shard.parent)
                    self._places.append((shard, start, length))
                    file.seek(length + _CHECKSUM, os.SEEK_CUR)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> bytes:
        shard, start, length = self._places[index]
        with shard.open("rb") as file:
            file.seek(start)
            return file.read(length)
