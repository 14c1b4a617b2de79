"""The paper's branch: a fine-tuned encoder under a linear classifier."""

import dataclasses
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from sbmtl_jax.fields import later
from sbmtl_jax.method.paper.inner_loop import (
    InnerLoop,
    batch_loss,
    fine_tune,
    linear,
    zero_classifier,
)
from sbmtl_jax.method.parts import Branch, support_mask
from sbmtl_jax.types import Embedding, Normalization, Scores, Support, Weights

_MOST_STEPS_FOR_A_FOLDER = 300


class Tuned(NamedTuple):
    """The state of `FineTune`.

    Attributes:
        params: the adapted `blocks` and `classifier`.
        scores, statistics: [S, W] and what the blocks measured, if the support set fixes them.
        maps, mask: [S, ...] and [S], if it must be scored again beside the queries.
    """

    params: dict
    scores: Any = None
    statistics: Any = None
    maps: Any = None
    mask: Any = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class FineTune(Branch):
    """Fine-tunes a tunable encoder's last blocks and a linear classifier on the support set.

    Attributes:
        learned_ways: the classes of its meta-learned classifier. Without one, or on another
            number of classes, the classifier starts at zero, which favours no class.
        statistics: of the adapted blocks. If None, the pipeline's.
        offset_unit: if not 0, the blocks start from the encoder's weights plus this times a
            meta-learned offset. A frozen encoder then keeps its cache, and serves other branches.
    """

    encoders: tuple[Any]
    loop: InnerLoop = InnerLoop()
    learned_ways: int | None = None
    statistics: Normalization | None = None
    offset_unit: float = later(0.0)
    augmented_output = "maps"
    fine_tunes = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "statistics", self.statistics and Normalization(self.statistics))

    @property
    def independent(self) -> bool:
        return self.statistics is Normalization.SUPPORT

    @property
    def fixed_ways(self) -> int | None:
        return self.learned_ways

    def under(self, statistics: Normalization) -> "FineTune":
        adapted = statistics if statistics.reads_queries else Normalization.SUPPORT
        return dataclasses.replace(self, statistics=self.statistics or adapted)

    def inductive(self) -> "FineTune":
        return dataclasses.replace(self, statistics=None)

    def for_folders(self) -> "FineTune":
        return self.inductive().with_loop(max_steps=self.loop.max_steps or _MOST_STEPS_FOR_A_FOLDER)

    def with_loop(self, **changes: Any) -> "FineTune":
        return dataclasses.replace(self, loop=dataclasses.replace(self.loop, **changes))

    def restore(self, stored: dict) -> Tuned:
        return Tuned(**stored)

    def init(self, key: Array) -> dict:
        (encoder,), weights = self.encoders, {}
        if self.offset_unit:
            shapes = encoder.top_params(jax.eval_shape(encoder.init, key)["params"])
            weights["offset"] = optax.tree.zeros_like(shapes)
        if self.learned_ways:
            uniform = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
            weights["kernel"] = uniform(key, (encoder.features, self.learned_ways))
            weights["bias"] = jnp.zeros(self.learned_ways)
        return weights

    def adapt(self, weights: Weights, support: Support, key: Array) -> Tuned:
        (encoder,) = self.encoders
        maps, targets = support.embedding[encoder.name]["maps"], support.targets
        loop, examples = self.loop, [maps] * self.loop.clean_copies
        if support.augmented is not None:
            loop = dataclasses.replace(loop, epochs=loop.augmented_epochs)
            examples.append(support.augmented[encoder.name]["maps"])
        inputs = jnp.concatenate(examples)
        inputs = inputs if loop.second_order else lax.stop_gradient(inputs)
        labels = jnp.tile(targets, (len(inputs) // len(maps), 1))

        def loss(params: dict, batch: Array) -> Array:
            return batch_loss(self.logits(params, None, inputs[batch])[0], labels, batch)

        params = fine_tune(loop, loss, self.initial_params(weights, support), labels, key)
        mask = support_mask(targets)
        if self.statistics is Normalization.EPISODE:
            return Tuned(params, maps=maps, mask=mask)
        return Tuned(params, *self.logits(params, None, maps, mask))

    def score(self, state: Tuned, queries: Embedding, query_mask: Array) -> Scores:
        maps = queries[self.encoders[0].name]["maps"]
        if self.statistics is Normalization.EPISODE:
            both = jnp.concatenate([state.maps, maps])
            mask = jnp.concatenate([state.mask, query_mask])
            logits, _ = self.logits(state.params, None, both, mask)
            return Scores(logits[: len(state.maps)], logits[len(state.maps) :])
        statistics = None if self.statistics is Normalization.QUERIES else state.statistics
        logits, _ = self.logits(state.params, statistics, maps, query_mask)
        return Scores(state.scores, logits)

    def initial_params(self, weights: Weights, support: Support) -> dict:
        (encoder,) = self.encoders
        blocks = encoder.top_params(weights["encoders"][encoder.name]["params"])
        blocks = lax.stop_gradient(blocks) if encoder.frozen else blocks
        own = weights.get("branches", {}).get(self.name)
        if self.offset_unit:
            blocks = optax.tree.add_scale(blocks, self.offset_unit, own["offset"])
        classifier = zero_classifier(encoder.features, support.targets)
        if support.targets.shape[1] == self.learned_ways:
            classifier = {name: own[name] for name in classifier}
        return {"blocks": blocks, "classifier": classifier}

    def logits(
        self, params: dict, statistics: Any | None, maps: Array, mask: Array | None = None
    ) -> tuple[Array, Any]:
        features, statistics = self.encoders[0].run_top(params["blocks"], statistics, maps, mask)
        return linear(params["classifier"], features), statistics
