"""An accelerator's answers are the CPU's, though each runs its own form of the layers."""

import jax
import numpy as np
import pytest

from tests import tiny

pytestmark = pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs an accelerator")


@pytest.mark.parametrize("model", ["paper_file", "anyway_file"])
def test_episodes_under_vmap_get_the_cpus_logits(model, request, folder, tmp_path):
    common = [f"--data={folder}", f"--model={request.getfixturevalue(model)}", "--save_logits"]
    common += ["--ways=3", "--shots=3", "--queries=5", "--episodes=8"]
    runs = {"cpu": ("float32", "cpu"), "float32": ("float32", ""), "bfloat16": ("bfloat16", "")}
    processes = [
        tiny.start(
            "evaluate",
            *common,
            f"--precision={precision}",
            f"--out={tmp_path / name}",
            JAX_PLATFORMS=platform,
            XLA_PYTHON_CLIENT_PREALLOCATE="false",
        )
        for name, (precision, platform) in runs.items()
    ]
    for process in processes:
        tiny.finish(process)
    cpu, full, mixed = (np.load(tmp_path / name / "logits.npz")["logits"] for name in runs)
    tiny.assert_close(full, cpu, 1e-3)
    assert np.abs(mixed - cpu).mean() < 0.05 * cpu.std()
