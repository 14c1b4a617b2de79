"""Models and images small enough to test with, made by the same code as the real ones."""

import functools
import os
import socket
import subprocess
import sys
from pathlib import Path

import chex
import jax
import numpy as np
from PIL import Image

from sbmtl_jax.method.anyway.gnn import AnyWayGNN
from sbmtl_jax.method.anyway.probe import Probe
from sbmtl_jax.method.encoders import ResNetViews
from sbmtl_jax.method.paper import recipes
from sbmtl_jax.method.paper.fine_tune import FineTune
from sbmtl_jax.method.paper.inner_loop import InnerLoop
from sbmtl_jax.method.pipeline import Model, Pipeline
from sbmtl_jax.nets.resnet import ResNet
from sbmtl_jax.runtime.devices import Compiled
from sbmtl_jax.runtime.model_file import SHIPPED_FOLDER, read_file, save_model
from sbmtl_jax.training.stages import fresh_weights

ROOT = Path(__file__).parents[1]
SIZE, WAYS = 16, 3
NET = ResNet((1, 1), 4)
MINIATURE = f"--flagfile={ROOT / 'experiments/configs/miniature.flags'}"


def images(labels, seed=0, size=SIZE, noise=40):
    """Each class is a pattern of its own under noise."""
    patterns = [np.random.default_rng(int(label)).uniform(0, 255, (2, 2, 3)) for label in labels]
    clean = np.stack(patterns).repeat(size // 2, axis=1).repeat(size // 2, axis=2)
    noisy = clean + np.random.default_rng(seed).normal(0, noise, clean.shape)
    return noisy.clip(0, 255).astype(np.uint8)


def write_classes(root, classes=6, count=12, seed=0, noise=40):
    for label in range(classes):
        (root / f"class{label}").mkdir(parents=True)
        for i, image in enumerate(images([label] * count, [seed, label], noise=noise)):
            Image.fromarray(image).save(root / f"class{label}" / f"{i:02}.png")
    return root


def shaken(tree, seed=0):
    """Fresh weights hold zeros and ones, under which many mistakes would cancel."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: x + 0.2 * rng.standard_normal(x.shape).astype(x.dtype), tree)


@functools.cache
def paper_model():
    pipeline = recipes.sbmtl(
        NET, 1, WAYS, SIZE, InnerLoop(epochs=3, batch_size=4, augmented_epochs=1)
    )
    weights = fresh_weights(pipeline, WAYS, 0, {})
    for encoder in weights["encoders"].values():
        encoder["params"] = shaken(encoder["params"])
    return Model(pipeline, {**weights, "head": shaken(weights["head"])}, {})


@functools.cache
def anyway_model():
    """The hand-set probe and a fine-tuned block under a trained GNN, on a random encoder."""
    encoder = ResNetViews(name="resnet", net=ResNet((1, 1), 8), adapted_blocks=1, frozen=True)
    loop = InnerLoop("adam", 0.005, batch_size=16, epochs=8, max_steps=12)
    branches = (
        Probe(name="resnet_probe", encoders=(encoder,)),
        FineTune(name="tuned", encoders=(encoder,), loop=loop),
    )
    pipeline = Pipeline(branches, AnyWayGNN(), SIZE)
    weights = {
        "encoders": {"resnet": jax.device_get(jax.jit(encoder.init)(jax.random.key(0)))},
        "head": read_file(SHIPPED_FOLDER / "small.safetensors", "model")[1]["head"],
    }
    return Model(pipeline, weights, {})


def saved(model, folder):
    save_model(model, folder / "model.safetensors")
    return folder / "model.safetensors"


def start(*arguments, **environment):
    """Starts `sbmtl` in a process of its own."""
    return subprocess.Popen(
        [sys.executable, "-m", "sbmtl_jax", *map(str, arguments)],
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0):
    output, errors = process.communicate(timeout=600)
    assert process.returncode == status, errors
    return output, errors


def start_together(commands, **environment):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    cluster = {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": "2", **environment}
    return [start(*x, JAX_PROCESS_ID=str(i), **cluster) for i, x in enumerate(commands)]


def two_processes(*arguments, **environment):
    for process in start_together([arguments] * 2, **environment):
        finish(process)


def assert_close(actual, expected, tolerance=1e-5):
    """Each leaf is within `tolerance` of its own largest value, so a small one is checked too."""
    chex.assert_trees_all_equal_shapes(actual, expected)
    largest = max(float(np.abs(x).max()) for x in jax.tree.leaves(expected))
    assert largest > 0
    # A leaf that should be zero holds only rounding.
    scales = jax.tree.map(lambda x: max(float(np.abs(x).max()), 1e-6 * largest), expected)
    scaled = (jax.tree.map(np.divide, tree, scales) for tree in (actual, expected))
    chex.assert_trees_all_close(*scaled, rtol=0, atol=tolerance)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def with_gradients(function, *inputs):
    """Runs under the compiler options that the product uses."""

    def run(*inputs):
        output, pullback = jax.vjp(function, *inputs)
        return output, pullback(normal(9, *output.shape))

    return Compiled(run)(*inputs)
