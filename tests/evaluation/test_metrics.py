import math

import numpy as np
import pytest

from sbmtl_jax.evaluation.metrics import asymmetry, calibration_error, confusion_matrix, interval


def test_interval():
    # The deviation is 10√2, so the standard error is 10.
    assert interval([70, 90]) == pytest.approx(19.6)
    assert interval(np.full(9, 80.0)) == 0
    assert interval([80]) == 0
    assert math.isnan(interval([]))


def test_confusion_matrix_has_a_row_for_each_true_class():
    found = confusion_matrix([0, 0, 0, 1], [0, 1, 1, 1], classes=3)
    assert found.tolist() == [[1, 2, 0], [0, 1, 0], [0, 0, 0]]


def test_confusion_matrix_takes_batches_of_narrow_integers():
    labels = np.array([[199], [199]], np.uint8)
    assert confusion_matrix(labels, labels, classes=200)[199, 199] == 2


def test_confusion_matrix_refuses_a_class_out_of_range():
    with pytest.raises(ValueError):
        confusion_matrix([0], [2], classes=2)


@pytest.mark.parametrize(
    ("confusion", "psi0", "psi1"),
    [
        ([[5, 0], [0, 5]], 0, 0),
        ([[3, 2], [2, 3]], 0, 0),
        # One-sided errors: C − Cᵀ holds ±0.2 and |E| is 0.2, so ψ₁ stops short of 1.
        ([[3, 2], [0, 5]], 0.2 * 2**0.5, 2**-0.5),
        # C − Cᵀ holds ±0.05 and |E| is √(0.2² + 0.15²) = 0.25.
        ([[6, 4], [3, 7]], 0.05 * 2**0.5, 0.1 * 2**0.5),
        # C − Cᵀ holds ±0.2 and ±0.1, and |E|² is 0.04 + 0.01 + 0.04.
        ([[1, 2, 0], [0, 2, 1], [0, 2, 2]], 0.1**0.5, 0.1**0.5 / 0.6),
    ],
)
def test_asymmetry(confusion, psi0, psi1):
    assert asymmetry(confusion) == pytest.approx((psi0, psi1))


def test_asymmetry_leaves_its_argument_alone():
    confusion = np.eye(2)
    asymmetry(confusion)
    assert confusion.tolist() == [[1, 0], [0, 1]]


def test_asymmetry_of_no_predictions_is_undefined():
    assert np.isnan(asymmetry(np.zeros((3, 3)))).all()


def test_calibration_error():
    # Three answers at 0.9 with two right, and one right answer at 0.3.
    found = calibration_error([0.9, 0.9, 0.9, 0.3], [True, True, False, True])
    assert found == pytest.approx(0.75 * (0.9 - 2 / 3) + 0.25 * 0.7)
    assert calibration_error([0.75] * 4, [1, 1, 1, 0]) == 0
    assert calibration_error([0.0, 1.0], [True, False]) == 1
    assert calibration_error([0.0, 1.0], [True, False], bins=1) == 0
    assert math.isnan(calibration_error([], []))
