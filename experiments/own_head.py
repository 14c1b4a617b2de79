"""Trains and evaluates a head of your own, with no change to the package.

python experiments/own_head.py source/train eurosat runs/own_head
"""

import dataclasses
import sys
from pathlib import Path

import flax.linen as nn

from sbmtl_jax import EvaluateConfig, Head, TrainConfig, evaluate, load_model, open_images, train


class WeightedSum(Head):
    """Learns one weight for each branch's scores."""

    @nn.compact
    def __call__(self, evidence):
        return sum(
            self.param(name, nn.initializers.ones, ()) * scores.queries
            for name, scores in evidence.scores.items()
        )


def run(source: str, target: str, out: Path, model: str = "small") -> dict:
    pipeline = dataclasses.replace(load_model(model).pipeline, head=WeightedSum())
    config = TrainConfig(
        head_episodes=20, head_steps=200, learning_rate=0.05, validation_episodes=0
    )
    train(config, open_images(source), out / "model", model=pipeline)
    # A file names its parts, and only you can say which code a name stands for.
    trained = load_model(out / "model", parts=[WeightedSum])
    return evaluate(EvaluateConfig(episodes=20), open_images(target), trained, out / "results")


if __name__ == "__main__":
    results = run(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
    print(f"{results['accuracy']:.1f}% ± {results['ci95']:.1f}")
