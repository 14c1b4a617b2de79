"""The frozen-feature methods against easyfsl and scikit-learn, on the same features."""

import jax
import numpy as np
import pytest

pytest.importorskip("easyfsl")
from performance.peer_methods import PAIRS, episode


@pytest.mark.parametrize("shots", [1, 5])
@pytest.mark.parametrize("name", [name for name in PAIRS if "1000" not in name])
def test_a_method_gives_the_probabilities_of_its_peer_whatever_the_padding(name, shots):
    support, labels, queries = episode(shots, shots, width=32, ways=4, queries=6)
    expected = PAIRS[name].theirs(support, labels, queries)
    assert expected.std() > 0.02
    targets = np.zeros((24, 5), np.float32)
    targets[np.arange(len(labels)), labels] = 1
    padded = np.resize(support, (24, 32)), targets, np.resize(queries, (27, 32))
    logits = jax.jit(PAIRS[name].ours)(None, *padded, np.arange(27) < 24)
    np.testing.assert_allclose(jax.nn.softmax(logits)[:24, :4], expected, atol=2e-3)
