import dataclasses

import numpy as np
import pytest

from sbmtl_jax.config import EpisodeConfig
from sbmtl_jax.data.episodes import EpisodeSampler, query_groups
from sbmtl_jax.data.sets import ImageSet
from sbmtl_jax.errors import InputError

LABELS = np.arange(8, dtype=np.int32).repeat(90)
DATA = ImageSet([b""] * len(LABELS), LABELS, tuple("abcdefgh"), [""] * len(LABELS))
MIXES = ("balanced", "dirichlet", "one_class", "single")


@pytest.mark.parametrize("mix", MIXES)
def test_an_episode_is_a_function_of_seed_and_index_with_true_and_disjoint_sets(mix):
    config = EpisodeConfig(query_mix=mix)
    sampler, backwards = EpisodeSampler(DATA, config, 3), EpisodeSampler(DATA, config, 3)
    for index, again in zip(
        range(20), reversed([backwards(i) for i in range(19, -1, -1)]), strict=True
    ):
        episode = sampler(index)
        np.testing.assert_equal(tuple(episode), tuple(again))
        images = np.concatenate([episode.support, episode.queries])
        labels = np.concatenate([episode.support_labels, episode.query_labels])
        assert len(set(images)) == 25 + (1 if mix == "single" else 75)
        np.testing.assert_array_equal(LABELS[images], episode.classes[labels])
        np.testing.assert_array_equal(
            episode.support, EpisodeSampler(DATA, EpisodeConfig(), 3)(index).support
        )
    assert set(EpisodeSampler(DATA, config, 4)(0).support) != set(sampler(0).support)


def test_a_querys_position_says_nothing_of_its_class():
    sampler = EpisodeSampler(DATA, EpisodeConfig(), 0)
    means = np.mean([sampler(index).query_labels for index in range(400)], axis=0)
    np.testing.assert_allclose(means, 2, atol=0.3)


def test_a_smaller_alpha_skews_the_queries_more():
    def largest_class(alpha):
        sampler = EpisodeSampler(
            DATA, EpisodeConfig(query_mix="dirichlet", dirichlet_alpha=alpha), 0
        )
        return np.mean([np.bincount(sampler(index).query_labels).max() for index in range(100)])

    assert largest_class(0.3) > 42 > largest_class(2) > 25


def test_a_group_is_never_on_both_sides():
    groups = np.random.default_rng(0).integers(150, size=len(LABELS))
    sampler = EpisodeSampler(dataclasses.replace(DATA, groups=groups), EpisodeConfig(), 0)
    for episode in map(sampler, range(30)):
        assert not set(groups[episode.support]) & set(groups[episode.queries])


def test_only_label_groups_hold_one_query_of_each_class():
    episode = EpisodeSampler(DATA, EpisodeConfig(), 0)(0)
    for grouping in ("by_label", "random"):
        groups = query_groups(episode, grouping, 0, 0)
        assert sorted(groups.ravel()) == list(range(75))
        one_of_each = (np.sort(episode.query_labels[groups]) == np.arange(5)).all()
        assert one_of_each == (grouping == "by_label")


def test_a_short_class_is_named():
    data = dataclasses.replace(DATA, labels=np.where(np.arange(len(LABELS)) > 635, 0, LABELS))
    with pytest.raises(InputError, match="'h' has 6 images and an episode needs 20"):
        EpisodeSampler(data, EpisodeConfig(), 0)
