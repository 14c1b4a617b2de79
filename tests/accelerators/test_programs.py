"""The real programs at full size, compiled by XLA for an H100 and a T4."""

import functools
import re

import numpy as np
import pytest

from sbmtl_jax import EpisodeConfig, FewShotClassifier, Model, TrainConfig
from sbmtl_jax.data.episodes import EpisodeSampler
from sbmtl_jax.data.frames import Frames
from sbmtl_jax.data.sets import ImageSet
from sbmtl_jax.evaluation.episodes import Variant, predict_episodes
from sbmtl_jax.method import edits
from sbmtl_jax.method.anyway.recipes import anyway
from sbmtl_jax.method.encoders import ViTViews
from sbmtl_jax.method.paper.recipes import sbmtl
from sbmtl_jax.runtime.runner import Runner, episode_bytes
from sbmtl_jax.training import stages
from sbmtl_jax.training.trainer import Trainer
from tests import tiny
from tests.accelerators.cards import WHEELS, compiling_for

pytestmark = pytest.mark.skipif(not WHEELS, reason="run make accelerators")
# What `auto` picks, and a classifier from an H100 that is opened on a T4.
H100, T4, MOVED = ("H100", "bfloat16"), ("T4", "float32"), ("T4", "bfloat16")
AT_ONCE = 2
LABELS = np.arange(5, dtype=np.int32).repeat(66)
DATA = ImageSet(list(tiny.images(LABELS)), LABELS, tuple("abcde"), list(map(str, range(330))))
BASE = anyway([ViTViews(name="vit", frozen=True)], True)


@functools.cache
def model(pipeline, precision):
    weights = stages.fresh_weights(pipeline, 5, 0, {})
    return Model(edits.with_precision(pipeline, precision), weights, {})


def check_precision(programs, precision):
    """Every convolution and every large product has the operands asked for, and float32 sums."""
    text = "\n".join(program.lowered for program in programs)
    found = re.findall(
        r"stablehlo\.(convolution|dot_general).*: \(tensor<(.*)>, .*> ?\) -> tensor<(.*)>", text
    )
    rounded = [(kind, output) for kind, operand, output in found if operand.endswith("bf16")]
    assert found and bool(rounded) == (precision == "bfloat16")
    assert all(output.endswith("f32") for kind, output in rounded if kind == "dot_general")
    assert all(
        x.endswith("f32" if not rounded else "bf16") for k, x, _ in found if k == "convolution"
    )
    assert "callback" not in text and "lapack" not in text


def check_no_grouped_convolution(programs):
    counts = re.findall(
        r"(?:feature|batch)_group_count = (\d+)", "".join(p.lowered for p in programs)
    )
    assert set(counts) <= {"1"}


@pytest.mark.parametrize(("card", "precision", "shots"), [(*H100, 5), (*H100, 50), (*T4, 5)])
def test_the_papers_episodes(card, precision, shots):
    paper = model(sbmtl(), precision)
    frames = Frames(DATA, paper.pipeline.frame_size)
    sampler = EpisodeSampler(DATA, EpisodeConfig(shots=shots), 0)
    variant = Variant(paper.pipeline, paper.weights["head"], sampler)
    with compiling_for(card) as programs:
        runner = Runner(paper, frames, range(len(DATA)))
        list(predict_episodes(runner, [variant], range(AT_ONCE), 0, AT_ONCE))
    _, adapt, _, _ = programs
    check_precision(programs, precision)
    check_no_grouped_convolution(programs)
    assert " while(" in adapt.compiled and "cudnn$conv" not in adapt.compiled
    check_memory(programs, episode_bytes(paper.pipeline, 5 * shots, 75))


def check_memory(programs, estimate):
    needed = max(program.scratch for program in programs) / AT_ONCE
    print(f"XLA needs {needed / 2**20:.0f} MiB an episode, and we expect {estimate / 2**20:.0f}")
    assert needed <= estimate <= 5 * needed


@pytest.mark.parametrize(("card", "precision"), [H100, T4])
@pytest.mark.parametrize("name", ["supervised", "episodic", "meta"])
def test_the_training_steps(card, precision, name):
    pipeline, weights, _ = model(sbmtl(), precision)
    config = TrainConfig(precision=precision, episodes_per_step=AT_ONCE, episodes_at_once=AT_ONCE)
    run = stages.Training(config, pipeline, Frames(DATA, pipeline.frame_size), None)
    stage = getattr(stages, f"{name}_stage")(run, weights)
    with compiling_for(card) as programs:
        trainer = Trainer(stage, config)
        trainer.run(trainer.load(range(1)))
    (program,) = programs
    check_precision(programs, precision)
    check_no_grouped_convolution(programs)
    assert trainer.steps_at_once > 1 and "input_output_alias" in program.compiled
    check_memory(programs, stage.episode_bytes)
    assert not re.findall(r".*unique_indices = false.*", program.lowered)


@pytest.mark.parametrize(("card", "precision"), [H100, T4, MOVED])
def test_base_fits_and_predicts(card, precision):
    classifier = FewShotClassifier(model(BASE, precision), True, precision=precision)
    few = DATA.subset(range(0, 330, 13))
    with compiling_for(card) as programs:
        classifier.fit_set(few).predict(few.images)
    check_precision(programs, precision)
    assert len(programs) == 5
