"""The work that benchmark.py times, as both sides see it."""

import dataclasses
import fcntl
import math
import os

WAYS, QUERIES, TRAINING_QUERIES, BATCH_SIZE, PHOTOS = 5, 15, 16, 16, 160
# How many times over an accelerator takes a row's steps or photos, to be busy for long enough.
ACCELERATOR_PASSES = 24
_TURN = "BENCHMARK_LOCK" in os.environ and os.open(os.environ["BENCHMARK_LOCK"], os.O_CREAT)


def start_preparing() -> None:
    if _TURN:
        fcntl.flock(_TURN, fcntl.LOCK_SH)


def wait_for_an_idle_machine() -> None:
    """Processes may compile together. Each is then timed alone, and keeps its turn till it ends."""
    if _TURN:
        fcntl.flock(_TURN, fcntl.LOCK_EX)


@dataclasses.dataclass(frozen=True)
class Job:
    """`repeats` episodes, steps or passes are timed. With more than one, a warm-up comes first."""

    title: str
    kind: str
    size: int = 224
    shots: int = 5
    augment: bool = False
    repeats: int = 1
    rivals: tuple[str, ...] = ("float32", "autocast")
    inner_epochs: int | None = None

    @property
    def inner_steps(self) -> int:
        epochs, copies = (5, 18) if self.augment else (15, 1)
        return math.ceil((self.inner_epochs or epochs) * copies * WAYS * self.shots / 8)


_PYTORCH = ("float32", "autocast", "compiled")
_WITH_ONNX, _WITH_VMAP = (*_PYTORCH, "onnx", "onnx int8"), (*_PYTORCH, "vmap")
ROWS = {
    "episode_224": Job("test episode, 224 px", "episode", repeats=2, rivals=_WITH_VMAP),
    "episode_84": Job("test episode, 84 px", "episode", 84, repeats=4, rivals=_WITH_VMAP),
    "shots_20": Job("20 shots, 84 px", "episode", 84, 20, repeats=2, rivals=_WITH_VMAP),
    "shots_50": Job("50 shots, 84 px", "episode", 84, 50, repeats=2, rivals=_WITH_VMAP),
    "augmented_20": Job("20 shots, augmented, 84 px", "episode", 84, 20, True, 2),
    "augmented_50": Job(
        "50 shots, augmented, 84 px, 1 epoch", "episode", 84, 50, True, 2, inner_epochs=1
    ),
    "meta": Job("meta-training step, 224 px", "meta", repeats=2, rivals=_PYTORCH),
    "episodic": Job("episodic pre-training step, 224 px", "episodic", repeats=2, rivals=_PYTORCH),
    "supervised": Job(
        "supervised step of 16 images, 224 px", "supervised", repeats=16, rivals=_PYTORCH
    ),
    "resnet": Job("ResNet-18 features, a JPEG", "resnet", repeats=2, rivals=_WITH_ONNX),
    "vit": Job("DINOv2 features, a JPEG", "vit", rivals=_WITH_ONNX),
    "siglip": Job("SigLIP 2 features, a JPEG", "siglip", rivals=_WITH_ONNX),
    "fast": Job("`fast`, an episode on cached features", "fast", 112, repeats=200, rivals=()),
    "host": Job("host time, an episode", "host", 84, repeats=4, rivals=()),
    "host_step": Job("host time, a supervised step", "host_step", 32, repeats=50, rivals=()),
    "one_image": Job("one image through `base`", "one_image", repeats=16, rivals=()),
    "launch": Job("`sbmtl evaluate` to its first episode", "launch", rivals=()),
    # One inner epoch needs the memory of any number.
    "memory_test": Job("50 shots, augmented, 224 px, 1 epoch", "episode", 224, 50, True, 1, (), 1),
    "memory_meta": Job(
        "meta-training, 50 shots, 224 px, 1 epoch", "meta", 224, 50, False, 1, (), 1
    ),
}
