"""The branch that fine-tunes a transformer on augmented images, where that can pay.

Each dense layer of the last blocks gains a low-rank term, and each of their norms an offset:

    W + rate × deviation(W) × A B        with B = 0 at the start

A class's score is the cosine to its vector, which starts at the class's mean. Adam takes steps of
one length in all of these, so the rates say how fast each moves. They are meta-learned, to first
order. Some labelled images join only for the last rounds, and their scores before that are honest.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from sbmtl_jax.data.augment import Augmentation, augment
from sbmtl_jax.data.turns import TURNS, turn
from sbmtl_jax.errors import InputError
from sbmtl_jax.method.algebra import unit
from sbmtl_jax.method.paper.inner_loop import InnerLoop, batch_loss, descend, draw_batches
from sbmtl_jax.method.parts import Branch, class_means, hide_absent_classes, support_mask
from sbmtl_jax.method.pipeline import preprocess
from sbmtl_jax.types import FRAMES, Embedding, Scores, Support, Weights

_ROUNDS_HELD_BACK = 7
MOST_IMAGES = 2048
_DENSE, _NORMS = ("query", "key", "value", "output", "fc1", "fc2"), ("norm1", "norm2")
_AUGMENTATION = Augmentation((0.6, 1.0), (0.1, 0.1, 0.0), (False, False))
_ADAM = optax.adam(1.0, b2=0.99)
_SHARPNESS, _WARM_UP = 16, 0.1
# Where the meta-learning of the rates starts.
_NORM_RATE, _CLASS_RATE, _A_RATE = 0.001, 0.003, 0.01
_ONE_IN, _MOST_HELD_BACK, _IMAGES_AT_ONCE = 5, 48, 16


class Progress(NamedTuple):
    """Between rounds.

    Attributes:
        moves: what Adam has added up, before the rates.
        centre, means: [F] and [W, F], of the features at the start.
        scores: [S, W], honest for the images that were held back, and zero for the rest.
    """

    moves: dict
    adam: Any
    centre: Array
    means: Array
    scores: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adapters(Branch):
    """It follows a branch that gives advice. Skipped, it has no scores, or zeros.

    Attributes:
        zoom: the side of the images that it reads, as a share of its encoder's.
        loop: its `learning_rate` is where the dense layers' rates start.
        fewest_shots, least_error: it is skipped with fewer shots in the mean, or where the advice
            gets a smaller share of the labelled images wrong.
    """

    encoders: tuple[Any]
    blocks: int = 8
    rank: int = 16
    zoom: float = 0.6875
    loop: InnerLoop = InnerLoop("adam", 0.008, batch_size=16, epochs=100, max_steps=100)
    fewest_shots: int = 10
    least_error: float = 0.02
    fine_tunes = True
    takes_advice = True
    rounds = 10
    independent = True

    @property
    def takes_padding(self) -> bool:  # type: ignore[override]
        return self.loop.max_steps is not None

    def with_loop(self, **changes: Any) -> "Adapters":
        if changes.get("second_order") or changes.get("clean_copies", 1) > 1:
            raise InputError("--second_order and --clean_copies need the paper's model; drop it.")
        return dataclasses.replace(self, loop=dataclasses.replace(self.loop, **changes))

    def for_varied_tasks(self) -> None:
        return None

    def reads_frames(self, targets: Any = None) -> Any:
        if targets is None or not self.loop.epochs:
            return self.loop.epochs > 0
        images, ways = targets.sum(), targets.any(axis=0).sum()
        return (images >= self.fewest_shots * ways) & (images <= MOST_IMAGES)

    def pays(self, support: Support) -> Array:
        assert support.advice
        targets = support.targets
        guesses = hide_absent_classes(support.advice.scores, targets).argmax(axis=1)
        wrong = jnp.mean(guesses != targets.argmax(axis=1), where=support_mask(targets))
        return self.reads_frames(targets) & (wrong >= self.least_error)

    def init(self, key: Array) -> dict:
        """The logs of the rates. A layer's is the sum of its block's and its kind's."""
        kinds = {kind: jnp.zeros(()) for kind in (*_DENSE, *_NORMS, "classes")}
        return {"blocks": jnp.zeros(self.blocks), **kinds}

    def adapt(self, weights: Weights, support: Support, key: Array) -> dict:
        enough = len(support.targets) >= 2 * self.fewest_shots and self.loop.epochs
        if not (enough and support.advice and FRAMES in support.embedding):
            return {}
        fixed, support = lax.stop_gradient((weights, support))

        def run() -> Progress:
            def step(progress: Progress, index: Array) -> tuple[Progress, None]:
                return self.one_round(fixed, support, key, progress, index), None

            return lax.scan(step, self.start(fixed, support, key), jnp.arange(self.rounds))[0]

        run = jax.jit(run)  # So that it is traced once.
        skip = jax.tree_util.Partial(optax.tree.zeros_like, jax.eval_shape(run))
        return self.finish(weights, lax.cond(self.pays(support), run, skip))

    def start(self, weights: Weights, support: Support, key: Array) -> Progress:
        params, targets = self._pretrained(weights), self._early(support)
        features = self._features_of_many(params, support.embedding[FRAMES]["pixels"])
        centre = class_means(targets, features).sum(axis=0) / targets.any(axis=0).sum()
        means = unit(targets.T @ unit(features - centre))

        def fresh(layer: dict, kind: str, key: Array) -> dict:
            if kind in _NORMS:
                return optax.tree.zeros_like(layer)
            inputs, outputs = layer["kernel"].shape
            a = jax.random.normal(key, (inputs, self.rank)) / _A_RATE
            return {"a": a, "b": jnp.zeros((self.rank, outputs))}

        moves: dict = {"classes": jnp.zeros_like(means)}
        for name in self._block_names:
            moves[name] = {kind: fresh(params[name][kind], kind, key) for kind in _DENSE + _NORMS}
        return Progress(moves, _ADAM.init(moves), centre, means, jnp.zeros_like(targets))

    def one_round(
        self, weights: Weights, support: Support, key: Array, progress: Progress, index: Array
    ) -> Progress:
        assert support.advice
        frames, targets = support.embedding[FRAMES]["pixels"], support.targets
        trust, early = support.advice.trust, self._early(support)
        batches = draw_batches(self.loop, jnp.where(index < _ROUNDS_HELD_BACK, early, targets), key)
        size = math.ceil(len(batches) / self.rounds)
        steps = index * size + jnp.arange(size)
        done = jnp.minimum(steps / len(batches), 1)
        warmth = jnp.minimum((steps + 1) / (_WARM_UP * len(batches)), 1)
        lengths = warmth * (1 + jnp.cos(jnp.pi * done)) / 2

        def state_at(moves: dict) -> dict:
            return self.with_weights(self.finish(weights, progress._replace(moves=moves)), weights)

        def loss(moves: dict, step: Array) -> Array:
            batch, state = batches[step], state_at(moves)
            images = self._augmented(frames[batch], trust, jax.random.fold_in(key, step))
            cosines = _cosines(state, self._features(state["params"], images))
            return batch_loss(_SHARPNESS * cosines, targets, batch)

        moves, adam = descend(_ADAM, loss, (progress.moves, progress.adam), steps, lengths)

        def honest_scores() -> Array:
            held = targets.any(axis=1) & ~early.any(axis=1)
            rows, state = jnp.argsort(~held, stable=True)[:_MOST_HELD_BACK], state_at(moves)
            scores = _cosines(state, self._features_of_many(state["params"], frames[rows]))
            return (jnp.arange(len(targets))[:, None] == rows) @ scores * held[:, None]

        scores = lax.cond(index == _ROUNDS_HELD_BACK - 1, honest_scores, lambda: progress.scores)
        return progress._replace(moves=moves, adam=adam, scores=scores)

    def finish(self, weights: Weights, progress: Progress) -> dict:
        """The state: each move times its rate."""
        logs, moves, adapters = weights["branches"][self.name], progress.moves, dict[str, dict]()
        for i, name in enumerate(self._block_names):
            adapters[name] = {}
            for kind, move in moves[name].items():
                rate = jnp.exp(logs["blocks"][i] + logs[kind])
                if kind in _NORMS:
                    adapters[name][kind] = optax.tree.scale(_NORM_RATE * rate, move)
                else:
                    rate *= self.loop.learning_rate / math.sqrt(self.rank)
                    adapters[name][kind] = {"a": _A_RATE * move["a"], "b": rate * move["b"]}
        classes = unit(progress.means + _CLASS_RATE * jnp.exp(logs["classes"]) * moves["classes"])
        known = {"centre": progress.centre, "scores": progress.scores}
        return {"adapters": adapters, "classes": classes, **known}

    def with_weights(self, state: dict, weights: Weights) -> dict:
        """Adds the tuned encoder's "params"."""
        if not state or "params" in state:
            return state

        def tuned(layer: dict, change: dict) -> dict:
            if "kernel" not in layer:
                return optax.tree.add(layer, change)
            return layer | {"a": change["a"], "b": jnp.std(layer["kernel"]) * change["b"]}

        params = dict(self._pretrained(weights))
        for name, changes in state["adapters"].items():
            params[name] = params[name] | {k: tuned(params[name][k], x) for k, x in changes.items()}
        return state | {"params": params}

    def score(self, state: dict, queries: Embedding, query_mask: Array) -> Scores | None:
        if not state:
            return None
        frames, ways = queries[FRAMES]["pixels"], len(state["classes"])
        cosines = lax.cond(
            state["classes"].any(),
            lambda: _cosines(state, self._features(state["params"], self._shrunk(frames))),
            lambda: jnp.zeros((*query_mask.shape, ways)),
        )
        return Scores(state["scores"], cosines)

    @property
    def _block_names(self) -> list[str]:
        """The last first."""
        depth = self.encoders[0].net.depth
        return [f"block{index}" for index in reversed(range(depth))][: self.blocks]

    def _pretrained(self, weights: Weights) -> dict:
        return lax.stop_gradient(weights["encoders"][self.encoders[0].name]["params"])

    def _early(self, support: Support) -> Array:
        """The targets, less every fifth group of each class, as far as `_MOST_HELD_BACK` go."""
        targets, rows = support.targets, jnp.arange(len(support.targets))
        groups = rows if support.groups is None else support.groups
        mates = groups[:, None] == groups
        firsts = targets * (mates.argmax(axis=1) == rows)[:, None]
        rank = (firsts * firsts.cumsum(axis=0)).sum(axis=1)
        held = (rank > 0) & (rank % _ONE_IN == 0)
        place = jnp.argsort(jnp.argsort(jnp.where(held, rank, jnp.inf), stable=True))
        early = targets * ~(mates @ (held & (place < _MOST_HELD_BACK)))[:, None]
        return jnp.where(early.any(axis=0), early, targets)  # A group may span a whole class.

    def _side(self, frames: Array) -> int:
        (encoder,) = self.encoders
        patches = self.zoom * (encoder.image_size or frames.shape[1]) / encoder.least_side
        return max(1, round(patches)) * encoder.least_side

    def _shrunk(self, frames: Array) -> Array:
        """As the augmentation shrinks them, with no smoothing."""
        shape = (frames.shape[0], self._side(frames), self._side(frames), 3)
        return jax.image.resize(frames.astype(jnp.float32), shape, "linear", antialias=False)

    def _augmented(self, frames: Array, trust: Array, key: Array) -> Array:
        crop_key, turn_key = jax.random.split(key)
        turns = jax.random.categorical(turn_key, jnp.log(trust), shape=(len(frames), 1, 1, 1))
        turned = jnp.select(
            [turns == k for k in range(TURNS)], [turn(frames, k) for k in range(TURNS)]
        )
        return augment(_AUGMENTATION, turned, self._side(frames), crop_key)

    def _features(self, params: dict, images: Array) -> Array:
        encoder = dataclasses.replace(self.encoders[0], image_size=None).split(1)
        outputs, _ = encoder.embed(params, None, preprocess(encoder, images, images.shape[1]))
        return encoder.run_top(params, None, outputs["maps"], None)[0]

    def _features_of_many(self, params: dict, frames: Array) -> Array:
        """A few at a time, which bounds the memory."""
        padded = jnp.pad(frames, [(0, -len(frames) % _IMAGES_AT_ONCE), *[(0, 0)] * 3])
        chunks = padded.reshape(-1, _IMAGES_AT_ONCE, *frames.shape[1:])
        features = lax.map(lambda x: self._features(params, self._shrunk(x)), chunks)
        return features.reshape(len(padded), -1)[: len(frames)]


def _cosines(state: dict, features: Array) -> Array:
    return unit(features - state["centre"]) @ state["classes"].T
