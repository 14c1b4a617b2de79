"""The paper's episodes in PyTorch: the *tuned* and *plain* baselines, and the training steps."""

import torch
import torch.nn.functional as F
from performance.pytorch_networks import leaves, linear, score_gnn, top, trainable_copy, trunk

BRANCHES = ("episodic", "supervised")


def adam(params, rate: float):
    tensors = leaves(params)
    return torch.optim.Adam(tensors, rate, fused=not tensors[0].is_meta)


def last_block(params: dict) -> int:
    return len(params) - 2


def fine_tune(weights, name: str, inputs, labels, batches, forward=top):
    """Returns the adapted last block and classifier. `inputs(batch)` gives that block's input."""
    encoder, learned = weights["encoders"][name]["params"], weights["branches"]["episodic"]
    classifier = learned if name == "episodic" else {k: 0 * x for k, x in learned.items()}
    params = trainable_copy(
        {"block": encoder[f"block{last_block(encoder)}"], "classifier": classifier}
    )
    optimizer = adam(params, 0.01)
    for batch in batches:
        F.cross_entropy(forward(inputs(batch), params), labels[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return params


def keeping_moments(params: dict) -> dict:
    if "kernel" not in params:
        return {name: keeping_moments(value) for name, value in params.items()}
    return {**params, "moments": [torch.zeros_like(params["norm"]["bias"]) for _ in range(2)]}


def tuned_episode(weights, images, labels, batches, views=(), forward=top, trunk=trunk):
    """Runs the frozen layers once. `images` are the support set, then the queries."""
    scores = {}
    for name in BRANCHES:
        params = weights["encoders"][name]["params"]
        params = keeping_moments(params) if len(views) else params
        with torch.no_grad():
            maps = trunk(images, params, last_block(params))
            extra = [
                trunk(x, params, last_block(params), False) for v in views for x in v.split(50)
            ]
        examples = torch.cat([maps[: len(labels)], *extra])
        every_label = labels.repeat(1 + len(views))
        adapted = fine_tune(weights, name, examples.__getitem__, every_label, batches, forward)
        with torch.no_grad():
            scores[name] = top(maps, adapted)
    with torch.no_grad():
        return score_gnn(scores, labels, weights["head"])


def plain_episode(weights, images, labels, batches):
    """Runs the frozen layers again at each step, and has no GNN."""
    total = 0
    for name in BRANCHES:
        params = weights["encoders"][name]["params"]

        def frozen(batch, params=params):
            return trunk(images[batch], params, last_block(params))

        adapted = fine_tune(weights, name, frozen, labels, batches)
        with torch.no_grad():
            total += top(frozen(slice(None)), adapted).softmax(1)
    return total[len(labels) :]


def meta_loss(weights, images, labels, query_labels, batches, forward=top, trunk=trunk):
    """Algorithm 1, to first order: gradients at the adapted weights go to the initial ones."""
    scores = {}
    for name in BRANCHES:
        params = weights["encoders"][name]["params"]
        with torch.set_grad_enabled(name == "episodic"):
            maps = trunk(images, params, last_block(params))
        adapted = fine_tune(weights, name, maps.detach().__getitem__, labels, batches, forward)
        if name == "episodic":
            start = {
                "block": params[f"block{last_block(params)}"],
                "classifier": weights["branches"][name],
            }
            adapted = _straight_through(start, adapted)
        with torch.set_grad_enabled(name == "episodic"):
            scores[name] = top(maps, adapted)
    return F.cross_entropy(score_gnn(scores, labels, weights["head"]), query_labels)


def _straight_through(start, adapted):
    if isinstance(start, dict):
        return {name: _straight_through(start[name], adapted[name]) for name in start}
    return start + (adapted - start).detach()


def _features(weights, name: str, images, trunk):
    params = weights["encoders"][name]["params"]
    return trunk(images, params, last_block(params) + 1).mean((2, 3))


def episodic_loss(weights, images, labels, query_labels, trunk=trunk):
    scores = {"features": _features(weights, "episodic", images, trunk)}
    return F.cross_entropy(score_gnn(scores, labels, weights["head"]), query_labels)


def supervised_loss(weights, images, labels, trunk=trunk):
    features = _features(weights, "supervised", images, trunk)
    return F.cross_entropy(linear(features, weights["head"]), labels)
