"""The one-file methods against scikit-learn, on the same features."""

import chex
import jax
import numpy as np
from absl.testing import parameterized
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestCentroid
from sklearn.preprocessing import normalize

from sbmtl_jax.method.baselines.logistic import Logistic
from sbmtl_jax.method.baselines.simpleshot import SimpleShot
from sbmtl_jax.method.encoders import ResNetEncoder
from sbmtl_jax.method.parts import hide_absent_classes
from sbmtl_jax.types import Support

ENCODERS = tuple(ResNetEncoder(name=name) for name in "ab")


def features(labels, seed):
    centres = np.random.default_rng(0).random((5, 60))
    x = np.float32(centres[labels] + np.random.default_rng(seed).random((len(labels), 60)) * 2)
    embedding = {"a": {"views": 7 * x[:, :20]}, "b": {"views": x[:, 20:]}}
    return embedding, np.hstack([normalize(x[:, :20]), normalize(x[:, 20:])]).astype(float)


class BaselinesTest(chex.TestCase):
    def run_branch(self, kind, shots):
        """With rows and columns of padding, which must change nothing."""
        branch, labels = kind(name="only", encoders=ENCODERS), np.arange(len(shots)).repeat(shots)
        (support, x), (queries, asked) = features([*labels, 0, 0], 1), features([0, 1] * 20, 2)
        targets = np.pad(np.eye(6, dtype=np.float32)[labels], ((0, 2), (0, 0)))

        @self.variant
        def probabilities(support, queries):
            state = branch.adapt({}, Support(support, targets), None)
            logits = branch.score(state, queries, None).queries
            return jax.nn.softmax(hide_absent_classes(logits, targets))[:, : len(shots)]

        return probabilities(support, queries), x[:-2], labels, asked

    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.parameters(((5, 5),), ((9, 2, 4, 1, 3),))
    def test_simpleshot_is_the_nearest_centroid(self, shots):
        found, x, labels, asked = self.run_branch(SimpleShot, shots)
        nearest = NearestCentroid().fit(x, labels).predict(asked)
        chex.assert_trees_all_equal(np.asarray(found).argmax(axis=1), nearest)

    @chex.variants(with_jit=True)
    @parameterized.parameters(((1, 1, 1),), ((5, 5),), ((9, 2, 4, 1, 3),))
    def test_logistic_is_scikit_learns(self, shots):
        found, x, labels, asked = self.run_branch(Logistic, shots)
        theirs = LogisticRegression(class_weight="balanced", tol=1e-9, max_iter=10_000)
        expected = theirs.fit(20 * x, labels).predict_proba(20 * asked)
        chex.assert_trees_all_close(found, expected, atol=3e-3)
