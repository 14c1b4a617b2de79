"""A pretrained encoder as PyTorch saved it. Each family's file turns one into its own network."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import safetensors

from sbmtl_jax.errors import InputError
from sbmtl_jax.nets import hub

Renames = Sequence[tuple[str, str | Callable[[re.Match], str]]]


class Loaded(NamedTuple):
    """A network with its variables, and what its family expects of pixels if nothing is stated."""

    net: Any
    params: dict
    statistics: dict
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    deviation: tuple[float, ...] = (0.229, 0.224, 0.225)
    image_size: int = 224


class Tensors:
    """One network's tensors by name, each read when it is asked for, in Flax's layout."""

    def __init__(self, file: Any, keys: dict[str, str]) -> None:
        self._file, self._keys, self._read = file, keys, set[str]()

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    def __getitem__(self, name: str) -> np.ndarray:
        self._read.add(name)
        return self._file.get_tensor(self._keys[name]).astype(np.float32, copy=False)

    def shape(self, name: str) -> list[int]:
        return self._file.get_slice(self._keys[name]).get_shape()

    def count(self, prefix: str) -> int:
        """How many numbered modules follow `prefix`."""
        return len(
            {x.removeprefix(prefix).split(".")[0] for x in self._keys if x.startswith(prefix)}
        )

    def kernel(self, name: str) -> np.ndarray:
        return self[f"{name}.weight"].transpose(2, 3, 1, 0)

    def dense(self, name: str) -> dict:
        """Of a linear layer, or of a convolution on `patchify`'s squares."""
        size, *rest = self.shape(f"{name}.weight")
        kernel = self.kernel(name).reshape(-1, size) if rest[1:] else self[f"{name}.weight"].T
        bias = self[f"{name}.bias"] if f"{name}.bias" in self else np.zeros(size, np.float32)
        return {"kernel": kernel, "bias": bias}

    def affine(self, name: str) -> dict:
        return {"scale": self[f"{name}.weight"], "bias": self[f"{name}.bias"]}

    def check_all_read(self, pattern: str) -> None:
        """A layer that we do not know would be silently left out."""
        for name in sorted(set(self._keys) - self._read):
            if re.match(pattern, name) and not name.endswith(("_tracked", "_ids", "mask_token")):
                raise ValueError(f"it has a layer that its family lacks, {self._keys[name]}")


class Pretrained:
    """The files of a hub name, a folder, or one safetensors file. Only the weights are required."""

    def __init__(self, source: str, revision: str | None = None) -> None:
        self.source, self.revision = source, hub.find_revision(source, revision)
        whole = self._json("config.json")
        self.kind = str(whole.get("architecture") or whole.get("model_type") or "")
        self.config = whole.get("vision_config") or whole
        self._file: Any = safetensors.safe_open(
            hub.find_file(source, hub.WEIGHTS, self.revision), "numpy"
        )

    def tensors(self, kinds: str, anchor: str, renames: Renames = ()) -> Tensors | None:
        """None if it is of another family.

        Args:
            kinds: a pattern for config.json's `model_type` or `architecture`, if it has one.
            anchor: a pattern for one tensor's name. What comes before it, such as `module.`, is
                dropped from every name.
            renames: substitutions from each library's names to those that the family reads.
        """
        keys = self._file.keys()
        prefixes = sorted(
            {m[1] for key in keys if (m := re.fullmatch(rf"(|.*?\.)({anchor})", key))}
        )
        if not prefixes or (self.kind and not re.fullmatch(kinds, self.kind)):
            return None
        if prefixes[1:]:
            raise ValueError(f"it holds several networks, under {prefixes[0]} and {prefixes[1]}")
        names = {}
        for key in (key for key in keys if key.startswith(prefixes[0])):
            name = key.removeprefix(prefixes[0])
            for pattern, replacement in renames:
                name = re.sub(pattern, replacement, name)
            names[name] = key
        return Tensors(self._file, names)

    def require(self, **settings: Any) -> None:
        """Refuses a variant that differs in something other than its tensors."""
        for name, value in settings.items():
            if self.config.get(name, value) != value:
                raise ValueError(f"its config.json sets {name} to {self.config[name]}")

    def with_its_pixels(self, loaded: Loaded) -> Loaded:
        """With the mean, deviation and size that timm's or transformers' files state."""
        if "architecture" in self.config:
            stated = self.config.get("pretrained_cfg", self.config)
            mean, deviation = stated.get("mean"), stated.get("std")
            size = stated.get("input_size", [None])[-1]
        else:
            stated = self._json("preprocessor_config.json")
            mean, deviation = stated.get("image_mean"), stated.get("image_std")
            if not stated.get("do_normalize", True):
                mean, deviation = 0, 1
            size = (stated.get("do_center_crop") and stated.get("crop_size")) or stated.get("size")
            if isinstance(size, dict):
                size = size.get("height") or size.get("shortest_edge")
        return loaded._replace(
            mean=_per_channel(mean, loaded.mean),
            deviation=_per_channel(deviation, loaded.deviation),
            image_size=int(size or loaded.image_size),
        )

    def _json(self, filename: str) -> dict:
        path = hub.find_if_any(self.source, filename, self.revision)
        try:
            return dict(json.loads(path.read_bytes())) if path else {}
        except (TypeError, ValueError) as error:
            raise InputError(f"{path} is not valid JSON; download it again.") from error


def _per_channel(value: Any, usual: tuple[float, ...]) -> tuple[float, ...]:
    return usual if value is None else tuple(np.broadcast_to(value, 3).astype(float).tolist())
