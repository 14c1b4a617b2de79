"""Write a saved classifier as one ONNX file, which runs without JAX.

sbmtl export --classifier=classifier.safetensors --out=classifier.onnx
"""

from pathlib import Path

from absl.flags import FlagValues

from sbmtl_jax import outputs
from sbmtl_jax.cli import flags


def define(values: FlagValues) -> None:
    flags.define_text(values, "classifier", "Give a file from sbmtl fit.")
    flags.define_text(values, "out", "Give the ONNX file to write.")


def run(values: FlagValues) -> None:
    flags.require(values, "classifier", "out")
    out = Path(values.out).expanduser()
    outputs.check(out)

    from sbmtl_jax.classifier.estimator import FewShotClassifier
    from sbmtl_jax.classifier.export import export_onnx

    export_onnx(FewShotClassifier.load(values.classifier), out)
    print(f"Saved {out}")
