"""The paper's episodes in PyTorch: one at a time or batched, and the training steps."""

import torch
import torch.nn.functional as F
from performance.pytorch_networks import leaves, linear, score_gnn, top, trainable_copy, trunk
from torch.utils._pytree import tree_map

BRANCHES = ("episodic", "supervised")


def adam(params, rate: float):
    tensors = leaves(params)
    return torch.optim.Adam(tensors, rate, fused=not tensors[0].is_meta)


def last_block(params: dict) -> int:
    return len(params) - 2


def starting_point(weights, name: str) -> dict:
    encoder, learned = weights["encoders"][name]["params"], weights["branches"]["episodic"]
    classifier = learned if name == "episodic" else {k: 0 * x for k, x in learned.items()}
    return {"block": encoder[f"block{last_block(encoder)}"], "classifier": classifier}


def fine_tune(weights, name: str, inputs, labels, batches, forward=top):
    """Returns the adapted last block and classifier. `inputs(batch)` gives that block's input."""
    params = trainable_copy(starting_point(weights, name))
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


def batched_episodes(weights, images, labels, batches):
    """`tuned_episode` under `torch.func.vmap`, over the first axis of `images`. It suits a GPU."""

    def loss(params, maps, labels):
        return F.cross_entropy(top(maps, params), labels)

    def adapted(params, maps):
        first = second = tree_map(torch.zeros_like, params)
        for step, batch in enumerate(batches, 1):
            gradient = torch.func.grad(loss)(params, maps[batch], labels[batch])
            first = tree_map(lambda m, g: m.lerp(g, 0.1), first, gradient)
            second = tree_map(lambda v, g: v.lerp(g * g, 0.001), second, gradient)
            rate, scale = 0.01 / (1 - 0.9**step), (1 - 0.999**step) ** -0.5

            def moved(x, m, v, rate=rate, scale=scale):
                return x - rate * m / (scale * v.sqrt() + 1e-8)

            params = tree_map(moved, params, first, second)
        return params

    def one(images):
        scores = {}
        for name in BRANCHES:
            params = weights["encoders"][name]["params"]
            maps = trunk(images, params, last_block(params))
            scores[name] = top(maps, adapted(starting_point(weights, name), maps))
        return score_gnn(scores, labels, weights["head"])

    with torch.no_grad():
        return torch.func.vmap(one)(images)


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
