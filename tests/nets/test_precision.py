import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sbmtl_jax import FewShotClassifier
from sbmtl_jax.nets import layers
from sbmtl_jax.runtime import devices
from tests import tiny
from tests.tiny import assert_close, normal, with_gradients


def rounded(x):
    return np.asarray(jnp.asarray(x, jnp.bfloat16), np.float32)


@pytest.mark.parametrize("matmul", [layers.matmul, layers.matmul.__wrapped__.__wrapped__])
def test_operands_are_rounded_and_sums_are_not_in_both_directions(matmul):
    x, y, cotangent = normal(0, 5, 300), normal(1, 300, 70), rounded(normal(9, 5, 70))
    found = with_gradients(lambda x, y: matmul(x, y, precision="bfloat16"), x, y)
    x, y = rounded(x), rounded(y)
    assert_close(found, (x @ y, (cotangent @ y.T, x.T @ cotangent)), 1e-6)


@pytest.mark.parametrize("rows", [65, 130])
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator keeps one batch size")
def test_a_row_gets_the_same_bits_wherever_it_lies(rows):
    x, kernel = normal(0, 256, 384), normal(1, 384, 384)
    linear = devices.Compiled(lambda x, kernel: layers.linear(x, kernel, "bfloat16"))
    np.testing.assert_array_equal(linear(x[-rows:], kernel), linear(x, kernel)[-rows:])


@pytest.mark.parametrize(
    ("platform", "capability", "expected"),
    [("gpu", "7.5", "float32"), ("gpu", "9.0", "bfloat16"), ("tpu", "", "bfloat16")],
)
def test_auto_follows_the_device(monkeypatch, platform, capability, expected):
    device = types.SimpleNamespace(platform=platform, compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    monkeypatch.setattr(devices, "has_bfloat16", devices.has_bfloat16.__wrapped__)
    assert devices.resolve_precision("auto") == expected


def test_a_classifier_keeps_the_precision_of_its_fit(anyway_file, tmp_path, monkeypatch):
    labels = np.arange(3).repeat(3)
    support, queries = (tiny.images(labels, seed, noise=90) for seed in (0, 1))
    answers = []
    for fast in (False, True):
        monkeypatch.setattr(devices, "has_bfloat16", lambda fast=fast: fast)
        fitted = FewShotClassifier(anyway_file, precision="auto").fit(support, labels)
        answers.append(fitted.predict_proba(queries))
        fitted.save(tmp_path / "saved")
        monkeypatch.setattr(devices, "has_bfloat16", lambda fast=fast: not fast)
        reopened = FewShotClassifier.load(tmp_path / "saved").predict_proba(queries)
        np.testing.assert_array_equal(reopened, answers[-1])
    assert 1e-6 < np.abs(answers[0] - answers[1]).max() < 0.05
