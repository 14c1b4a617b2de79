"""The frozen-feature methods as others wrote them: easyfsl's and scikit-learn's.

Each `theirs` takes one episode's support features, labels and query features, and gives
probabilities or scores. `ours` is the branch and head with the same settings.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from sklearn.svm import LinearSVC
from torch.nn.functional import normalize

from sbmtl_jax import Branch, Head, Pipeline, Support, adapt, score
from sbmtl_jax.method.baselines.bdcspn import BDCSPN, LaplacianShot
from sbmtl_jax.method.baselines.metaopt import SVM
from sbmtl_jax.method.baselines.protonet import Prototypes
from sbmtl_jax.method.baselines.ptmap import PTMAP
from sbmtl_jax.method.baselines.tim import TIM, AlphaTIM
from sbmtl_jax.method.baselines.transductive import UnitFeatures
from sbmtl_jax.method.encoders import ResNetEncoder
from sbmtl_jax.method.softmax_sum import SoftmaxSum

# Its backbones import torchvision, and no method here has a backbone.
for _name in ("", ".feat_resnet12", ".predesigned_modules"):
    sys.modules[f"easyfsl.modules{_name}"] = mock.Mock()
methods = importlib.import_module("easyfsl.methods")


class Pair(NamedTuple):
    theirs: Callable
    head: Head
    branch: type[Branch] = UnitFeatures

    def ours(self, _, support, targets, queries, mask):
        branch = self.branch(name="only", encoders=(ResNetEncoder(name="given"),))
        pipeline = Pipeline((branch,), self.head)
        state = adapt(pipeline, {}, Support({"given": {"views": support}}, targets), None)
        return score(pipeline, {}, state, {"given": {"views": queries}}, mask)


def episode(seed: int, shots: int, width: int, ways: int = 5, queries: int = 15) -> tuple:
    """Positive features of overlapping classes: the support set, its labels and the queries."""
    rng, labels = np.random.default_rng(seed), np.arange(ways).repeat(shots)
    both = np.concatenate([labels, rng.permutation(np.arange(ways).repeat(queries))])
    centres = rng.standard_normal((ways, width)) * 2 / width**0.25
    x = np.float32(np.square(1 + centres[both] + 1.5 * rng.standard_normal((len(both), width))))
    return x[: len(labels)] / 10, labels, x[len(labels) :] / 10


def _on_tensors(function: Callable) -> Callable:
    return lambda *arrays: function(*map(torch.tensor, arrays)).numpy()


def _easyfsl(method, support, labels, queries):
    method.process_support_set(support, labels)
    return method(queries)


def _on_unit_features(kind: type, **settings) -> Callable:
    return _on_tensors(functools.partial(_easyfsl, kind(feature_normalization=2, **settings)))


@_on_tensors
def _protonet(*episode):
    return (-(_easyfsl(methods.PrototypicalNetworks(), *episode) ** 2)).softmax(1)


@_on_tensors
def _bdcspn(*episode):
    return (10 * _easyfsl(methods.BDCSPN(feature_normalization=2), *episode)).softmax(1)


@_on_tensors
def _ptmap(support, labels, queries):
    """easyfsl leaves out the authors' centring, and clips at zero: a shift moves no distance."""
    support, queries = (normalize(x.sqrt()) for x in (support, queries))
    support, queries = (normalize(x - x.mean(0)) + 1 for x in (support, queries))
    method = methods.PTMAP(fine_tuning_steps=20, power_factor=1)
    return _easyfsl(method, support, labels, queries)


def _tim_by_its_paper(tsallis: bool, support, labels, queries):
    """easyfsl has neither the Euclidean form nor α-TIM, so this one is our own."""
    support, queries, ways = normalize(support), normalize(queries), int(labels.max()) + 1
    means = torch.stack([support[labels == c].mean(0) for c in range(ways)]).requires_grad_()
    adam, alpha = torch.optim.Adam([means], 1e-4), 2 if len(labels) < 5 * ways else 7

    def logits(x):
        return -7.5 * torch.cdist(x, means) ** 2

    def entropy(p):
        return (1 - (p**alpha).sum(-1)) / (alpha - 1) if tsallis else -(p * p.log()).sum(-1)

    for _ in range(1000):
        p, errors = logits(queries).softmax(1), torch.nn.CrossEntropyLoss()(logits(support), labels)
        adam.zero_grad()
        ((1 if tsallis else 0.1) * (errors + entropy(p).mean()) - entropy(p.mean(0))).backward()
        adam.step()
    return logits(queries).softmax(1).detach()


def _svm(support, labels, queries):
    svm = LinearSVC(C=0.1, multi_class="crammer_singer", fit_intercept=False, tol=1e-5)
    scores = svm.fit(support, labels).decision_function(queries)
    return torch.tensor(scores).softmax(1).numpy()


def _cosine_tim(steps: int) -> Pair:
    theirs = _on_unit_features(methods.TIM, fine_tuning_steps=steps, use_softmax=True)
    return Pair(theirs, TIM(steps=steps, temperature=10.0, support_weight=1.0, cosine=True))


PAIRS = {
    "protonet": Pair(_protonet, SoftmaxSum(), Prototypes),
    "metaopt": Pair(_svm, SoftmaxSum(), SVM),
    "bdcspn": Pair(_bdcspn, BDCSPN()),
    "laplacianshot": Pair(_on_unit_features(methods.LaplacianShot), LaplacianShot()),
    "ptmap": Pair(_ptmap, PTMAP()),
    "tim, easyfsl's form, 50 steps": _cosine_tim(50),
    "tim, easyfsl's form, 1000 steps": _cosine_tim(1000),
    "tim": Pair(_on_tensors(functools.partial(_tim_by_its_paper, False)), TIM()),
    "alpha_tim": Pair(_on_tensors(functools.partial(_tim_by_its_paper, True)), AlphaTIM()),
}
