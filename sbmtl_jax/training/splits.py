"""Which classes train, and which are held out."""

from collections.abc import Mapping

import numpy as np

from sbmtl_jax.config import TrainConfig, bounds
from sbmtl_jax.data.episodes import EpisodeSampler, keep_classes
from sbmtl_jax.data.sets import ImageSet, join_domains
from sbmtl_jax.errors import InputError

Sets = ImageSet | Mapping[str, ImageSet]


def split(
    config: TrainConfig, data: Sets, validation: Sets | None
) -> tuple[ImageSet, ImageSet | None]:
    """Returns the training and validation sets, once each is known to fill an episode."""
    data = _joined(data)
    if config.images_per_class:
        data = keep_classes(data, np.arange(len(data.classes)), config.images_per_class)
    EpisodeSampler(data, config.episode, config.seed)
    if not config.validation_episodes:
        return data, None
    if validation is None:
        held_out = _a_fifth(data, bounds(config.episode.ways)[0])
        validation = keep_classes(data, held_out)
        data = keep_classes(data, np.setdiff1d(np.arange(len(data.classes)), held_out))
    validation = _joined(validation)
    if shared := sorted(set(data.classes) & set(validation.classes)):
        raise InputError(
            f"The class {shared[0]!r} is in both the training and the validation data; give "
            "--validation_data with other classes, or set --validation_episodes=0."
        )
    EpisodeSampler(validation, config.episode, config.seed)
    return data, validation


def _joined(sets: Sets) -> ImageSet:
    if isinstance(sets, ImageSet):
        return sets
    return join_domains(sets) if len(sets) > 1 else next(iter(sets.values()))


def _a_fifth(data: ImageSet, ways: int) -> np.ndarray:
    """Of the classes of each domain that can spare an episode's."""
    domains = data.classes_by_domain.values()
    held_out = [
        classes[np.linspace(0, len(classes) - 1, max(ways, len(classes) // 5)).round().astype(int)]
        for classes in domains
        if len(classes) >= 2 * ways
    ]
    if not held_out:
        raise InputError(
            f"The data has {max(map(len, domains))} classes, too few to hold out {ways} for "
            "validation; give --validation_data, or set --validation_episodes=0."
        )
    return np.concatenate(held_out)
