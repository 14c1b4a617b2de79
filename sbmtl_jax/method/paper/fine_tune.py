"""The branches of the paper and its baselines: fine-tuning, prototypes and bare features."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import optax
from jax import Array, lax

from sbmtl_jax.errors import check_choice
from sbmtl_jax.method.encoders import ResNetEncoder
from sbmtl_jax.method.paper.inner_loop import InnerLoop, fine_tune
from sbmtl_jax.method.parts import Branch, class_means, hide_absent_classes, support_mask
from sbmtl_jax.nets.layers import apply_normalized
from sbmtl_jax.types import Embedding, Scores, Support, Weights


@dataclasses.dataclass(frozen=True, kw_only=True)
class FineTune(Branch):
    """Fine-tunes a ResNet's last blocks and a linear classifier on the support set.

    Attributes:
        learned_ways: the classes of its meta-learned classifier. Without one, or on another
            number of classes, the classifier starts at zero, which favours no class.
        statistics: what the adapted blocks normalise with when they score: the whole `episode`,
            the `support` set, or for the `queries` their own batch. In the inner loop they use
            each batch's.
    """

    encoders: tuple[ResNetEncoder]
    loop: InnerLoop = InnerLoop()
    learned_ways: int | None = None
    statistics: str = "episode"
    augmented_output = "maps"

    def __post_init__(self) -> None:
        check_choice("statistics", self.statistics, ("episode", "support", "queries"))

    @property
    def independent(self) -> bool:
        return self.statistics == "support"

    def inductive(self) -> "FineTune":
        return dataclasses.replace(self, statistics="support")

    def init(self, key: Array) -> dict:
        if self.learned_ways is None:
            return {}
        shape = (self.encoders[0].net.features, self.learned_ways)
        kernel = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")(key, shape)
        return {"kernel": kernel, "bias": jnp.zeros(self.learned_ways)}

    def adapt(self, weights: Weights, support: Support, key: Array) -> dict:
        (encoder,) = self.encoders
        maps, targets = support.embedding[encoder.name]["maps"], support.targets
        loop, examples = self.loop, [maps] * self.loop.clean_copies
        if support.views is not None:
            loop = dataclasses.replace(loop, epochs=loop.augmented_epochs)
            examples.append(support.views[encoder.name]["maps"])
        inputs = lax.stop_gradient(jnp.concatenate(examples))
        labels = jnp.tile(targets, (len(inputs) // len(maps), 1))

        def loss(params: dict, batch: Array) -> Array:
            logits, _ = self.logits(params, None, inputs[batch])
            logits = hide_absent_classes(logits, targets)
            return optax.softmax_cross_entropy(logits, labels[batch]).mean()

        params = fine_tune(loop, loss, self.initial_params(weights, support), labels, key)
        mask = support_mask(targets)
        if self.statistics == "episode":
            return {"params": params, "maps": maps, "mask": mask}
        scores, statistics = self.logits(params, None, maps, mask)
        return {"params": params, "scores": scores, "statistics": statistics}

    def score(self, state: dict, queries: Embedding, query_mask: Array) -> Scores:
        maps = queries[self.encoders[0].name]["maps"]
        if self.statistics == "episode":
            both = jnp.concatenate([state["maps"], maps])
            mask = jnp.concatenate([state["mask"], query_mask])
            logits, _ = self.logits(state["params"], None, both, mask)
            return Scores(logits[: -len(maps)], logits[-len(maps) :])
        statistics = None if self.statistics == "queries" else state["statistics"]
        return Scores(
            state["scores"], self.logits(state["params"], statistics, maps, query_mask)[0]
        )

    def initial_params(self, weights: Weights, support: Support) -> dict:
        (encoder,) = self.encoders
        blocks = encoder.top.select(weights["encoders"][encoder.name]["params"])
        ways, dtype = support.targets.shape[1], support.targets.dtype
        if ways == self.learned_ways:
            classifier = weights["branches"][self.name]
        else:
            kernel = jnp.zeros((encoder.net.features, ways), dtype)
            classifier = {"kernel": kernel, "bias": jnp.zeros(ways, dtype)}
        return {
            "blocks": lax.stop_gradient(blocks) if encoder.frozen else blocks,
            "classifier": classifier,
        }

    def logits(
        self, params: dict, statistics: Any | None, maps: Array, mask: Array | None = None
    ) -> tuple[Array, Any]:
        top = self.encoders[0].top
        features, statistics = apply_normalized(top, params["blocks"], statistics, maps, mask)
        return features @ params["classifier"]["kernel"] + params["classifier"]["bias"], statistics


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prototypes(Branch):
    """ProtoNet: minus the squared distance to each class's mean."""

    augmented_output = "views"
    independent = True

    def adapt(self, weights: Weights, support: Support, key: Array) -> dict:
        features = self.views(support.embedding)
        copies = [features] if support.views is None else [features, self.views(support.views)]
        mean_copy = jnp.concatenate(copies).reshape(-1, *features.shape).mean(axis=0)
        prototypes = class_means(support.targets, mean_copy)
        return {"prototypes": prototypes, "scores": self._closeness(features, prototypes)}

    def score(self, state: dict, queries: Embedding, query_mask: Array) -> Scores:
        return Scores(state["scores"], self._closeness(self.views(queries), state["prototypes"]))

    @staticmethod
    def _closeness(features: Array, prototypes: Array) -> Array:
        return -jnp.square(features[:, None] - prototypes).sum(axis=-1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Features(Branch):
    """Hands the head features in place of scores, for episodic pre-training."""

    independent = True

    def adapt(self, weights: Weights, support: Support, key: Array) -> dict:
        return {"features": self.views(support.embedding)}

    def score(self, state: dict, queries: Embedding, query_mask: Array) -> Scores:
        return Scores(state["features"], self.views(queries))
