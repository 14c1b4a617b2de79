"""TIM (Boudiaf et al. 2020) and α-TIM (Veilleux et al. 2021), with their authors' settings.

From the class means, Adam moves the prototypes to minimise

    support_weight × cross-entropy(support) − H(mean P) + certainty_weight × mean H(P)

where P are the queries' probabilities, and H is an entropy.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from sbmtl_jax.method.algebra import TINY, unit
from sbmtl_jax.method.baselines.transductive import Points, TransductiveHead
from sbmtl_jax.method.parts import ABSENT


class TIM(TransductiveHead):
    """Its logits are −temperature × ‖x − prototype‖² / 2 or, if `cosine`, temperature × cosine."""

    steps: int = 1000
    learning_rate: float = 1e-4
    temperature: float = 15.0
    support_weight: float = 0.1
    certainty_weight: float = 0.1
    cosine: bool = False

    independent = True
    assumes_balance = True

    def entropy(self, probabilities: Array, shots: Array) -> Array:
        """The terms whose sum over the classes is the entropy."""
        return -probabilities * jnp.log(probabilities + TINY)

    def together(self, points: Points) -> Array:
        # The classes lie along the first axis, so that each step works on long rows.
        x, count = jnp.concatenate([points.support, points.queries]), len(points.support)
        labels = jnp.pad(points.targets.T, ((0, 0), (0, len(points.queries))))
        shares = jnp.pad(points.mask / points.mask.sum(), (count, 0))
        present = labels.any(axis=1, keepdims=True)
        shots = labels.sum() / present.sum()

        def logits(prototypes: Array) -> Array:
            if self.cosine:
                closeness = unit(prototypes) @ x.T
            else:
                closeness = prototypes @ x.T - jnp.square(prototypes).sum(axis=1, keepdims=True) / 2
            return jnp.where(present, self.temperature * closeness, ABSENT)

        def loss(prototypes: Array) -> Array:
            logarithms = nn.log_softmax(logits(prototypes), axis=0)
            probabilities = jnp.exp(logarithms)
            errors = -(labels * logarithms).sum() / labels.sum()
            spread = self.entropy(probabilities @ shares, shots).sum()
            doubt = (self.entropy(probabilities, shots) @ shares).sum()
            return self.support_weight * errors - spread + self.certainty_weight * doubt

        def step(carry: tuple, _: None) -> tuple[tuple, None]:
            prototypes, state = carry
            updates, state = adam.update(jax.grad(loss)(prototypes), state)
            return (prototypes + updates, state), None

        adam, start = optax.adam(self.learning_rate), points.prototypes
        (prototypes, _), _ = lax.scan(step, (start, adam.init(start)), length=self.steps)
        return logits(prototypes).T[count:]


class AlphaTIM(TIM):
    """Tsallis entropy, which bears skewed queries, with α = 2 below 5 shots and 7 from there."""

    support_weight: float = 1.0
    certainty_weight: float = 1.0

    independent = True
    assumes_balance = False

    def entropy(self, probabilities: Array, shots: Array) -> Array:
        """Less a constant."""
        return -jnp.where(shots < 5, probabilities**2, probabilities**7 / 6)
