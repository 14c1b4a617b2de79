"""A fitted classifier as one ONNX file."""

import importlib.util
import json
import logging
import os
from pathlib import Path

import jax
import numpy as np

from sbmtl_jax import outputs
from sbmtl_jax.classifier.estimator import FewShotClassifier
from sbmtl_jax.classifier.portable import portable
from sbmtl_jax.errors import InputError
from sbmtl_jax.method import edits
from sbmtl_jax.method.pipeline import classify
from sbmtl_jax.nets.precision import FULL

_OPSET = 21
_MOST_BYTES = 2 * 10**9  # A protocol buffer holds under 2 GiB.


def export_onnx(classifier: FewShotClassifier, path: str | os.PathLike) -> None:
    """From `images`, uint8 [N, side, side, 3], to `probabilities` [N, classes], each image alone.

    The metadata holds the `classes` as a JSON list, and the `levels` that make a deep image RGB.
    """
    if not importlib.util.find_spec("jax2onnx"):
        raise InputError('Export needs jax2onnx; in the clone, run pip install ".[export]".')
    path, labeller = Path(path).expanduser(), classifier.labeller_
    outputs.check(path)
    pipeline, weights, _ = labeller.model
    if sum(x.nbytes for x in jax.tree.leaves((weights, labeller.state))) > _MOST_BYTES:
        raise InputError("This classifier is over ONNX's limit of 2 GB; use smaller encoders.")

    if pipeline.precision != FULL:
        logging.getLogger(__name__).warning(
            "This classifier was fitted in bfloat16 and the ONNX file runs in float32, so their "
            "probabilities differ by up to about 0.01; with --precision=float32, fit gives one "
            "that matches."
        )
    pipeline = edits.with_precision(edits.inductive(pipeline), FULL)

    def of_one(image: jax.Array) -> jax.Array:
        answers = classify(pipeline, weights, labeller.state, image[None])
        return answers.probabilities[0, labeller.columns]

    # jax2onnx patches JAX and Flax while it traces, so it gets a finished trace.
    image = jax.ShapeDtypeStruct((pipeline.frame_size, pipeline.frame_size, 3), np.uint8)
    program = portable(of_one, image)

    import jax2onnx

    model = jax2onnx.to_onnx(
        lambda images: jax.vmap(program)(images)[0],
        [jax.ShapeDtypeStruct(("N", *image.shape), image.dtype)],
        model_name="sbmtl",
        opset=_OPSET,
        input_names=["images"],
        output_names=["probabilities"],
    )
    model.metadata_props.add(key="classes", value=json.dumps(classifier.classes_.tolist()))
    model.metadata_props.add(key="levels", value=json.dumps(vars(classifier.query_levels)))
    with outputs.output(path) as temporary:
        temporary.write_bytes(model.SerializeToString())
