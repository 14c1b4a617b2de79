"""The engine, on points that are made here."""

import numpy as np
import pytest

from sbmtl_jax.classifier.audit import Audit
from sbmtl_jax.labelling import choosing
from sbmtl_jax.labelling.choosing import NO_LABEL, choose


def clusters(sizes, seed=0, noise=0.1):
    rng = np.random.default_rng(seed)
    truths = np.arange(len(sizes)).repeat(sizes)
    points = rng.normal(size=(len(sizes), 32))[truths] / 32**0.5
    points += noise * rng.normal(size=points.shape)
    points -= points.mean(axis=0)
    return (points / np.linalg.norm(points, axis=1, keepdims=True)).astype(np.float32), truths


def from_nothing(points, count, **more):
    nothing, all_rows = np.full(len(points), NO_LABEL), np.ones(len(points), bool)
    return choose(points, nothing, [], all_rows, count, **more)


@pytest.mark.parametrize("seed", range(4))
def test_the_first_images_show_every_class_even_one_of_a_hundredth(seed):
    points, truths = clusters([200, 150, 100, 45, 5], seed)
    assert set(truths[from_nothing(points, 8)]) == set(truths)


def test_the_running_gains_are_those_of_the_formula():
    points = clusters([20, 20])[0].astype(float)
    noise, doubts = np.linspace(0.2, 0.6, 40), np.linspace(1, 0.1, 40)
    variance = choosing._Variance(points, noise, [0, 1], doubts)
    for row in (25, 7):
        variance.observe(row)
    seen, kernel = [0, 1, 25, 7], points @ points.T
    left = kernel[:, seen] @ np.linalg.inv(kernel[seen][:, seen] + np.diag(noise[seen]))
    covariance = kernel - left @ kernel[seen]
    expected = doubts @ covariance**2 / (np.diag(covariance) + noise)
    np.testing.assert_allclose(variance.gains(), expected, rtol=1e-6)


def test_labels_send_the_choice_to_where_classes_meet():
    seen, labels = [*range(12), *range(100, 112)], np.full(200, NO_LABEL)
    labels[seen] = [0, 1] * 6 + [2] * 12

    def share_of_the_mixed_cluster(labels):
        folders = (clusters([100, 100], seed, noise=0.1)[0] for seed in range(10))
        return np.mean(
            np.less([choose(x, labels, seen, np.ones(200, bool), 12) for x in folders], 100)
        )

    blind = share_of_the_mixed_cluster(np.full(200, NO_LABEL))
    assert share_of_the_mixed_cluster(labels) > blind + 0.15


def test_nothing_seen_unwanted_or_copied_is_chosen_and_the_list_ends():
    points, _ = clusters([10, 10])
    wanted = np.arange(20) >= 5
    chosen = choose(points, np.full(20, NO_LABEL), [5, 6], wanted, 50, lambda row, _: row % 2)
    assert sorted(chosen) == list(range(8, 20, 2))


def test_the_order_of_the_images_changes_nothing():
    points, _ = clusters([30, 30, 30])
    order = np.random.default_rng(0).permutation(90)
    assert order[from_nothing(points[order], 10)].tolist() == from_nothing(points, 10)


@pytest.mark.parametrize(("count", "sharpness"), [(200, 1), (200, 12), (3000, 12)])
def test_an_audits_interval_and_threshold_hold_for_overconfident_guesses(count, sharpness):
    rng, held, precise, accepted = np.random.default_rng(0), [], [], []
    for _ in range(200):
        confidence = rng.beta(sharpness, 1, count)
        right = rng.random(count) < confidence**1.5
        audit = Audit(confidence[:80], right[:80], confidence[80:])
        low, high = audit.errors()
        kept = right[80:][audit.others >= audit.threshold(0.85)]
        held.append(low <= (~right[80:]).sum() <= high and high - low < 0.35 * count)
        precise.append(not len(kept) or kept.mean() >= 0.85)
        accepted.append(len(kept) > 0)
    assert np.mean(held) >= 0.93 and np.mean(precise) >= 0.9
    assert np.mean(accepted) > 0.3 or sharpness == 1


def test_a_small_audit_vouches_for_nothing_and_later_labels_widen_it():
    def perfect(count, since=0):
        return Audit(np.ones(count), np.ones(count, bool), np.ones(1000), since)

    assert perfect(30).threshold(0.95) == np.inf and perfect(70).threshold(0.95) == 0
    assert perfect(70, since=250).threshold(0.95) == np.inf
    assert perfect(30).errors()[0] == 0 < perfect(30).errors()[1] < perfect(30, 250).errors()[1]
