import subprocess
import sys

import own_head
import pytest

from sbmtl_jax.cli.flags import from_flagfile
from sbmtl_jax.config import TrainConfig
from sbmtl_jax.runtime.model_file import load_model
from sbmtl_jax.training.recipes import make_pipeline
from tests import tiny


def test_the_papers_experiments_run_in_miniature_and_resume(folder, tmp_path):
    flags = ["--scale=miniature", f"--source={folder}", f"--targets={folder}", f"--out={tmp_path}"]
    flags += [f"--other_sources={tiny.write_classes(tmp_path / 'other', seed=1)}"]
    command = [sys.executable, tiny.ROOT / "experiments/reproduce.py", *flags]
    tables = subprocess.check_output(command, text=True, encoding="utf-8")
    for row in ("MetaOpt", "ProtoNet+FWT", "All Embed", "IMS-f"):
        assert row in tables
    for row in ("SB-MTL", "Linear MTL", "TransFT", "FT Last1", "ProtoNet", "before meta-training"):
        assert row in tables
    assert len(list(tmp_path.glob("results/*/results.json"))) == 12
    assert (tmp_path / "report/figure.png").exists()
    # With their timings, which would differ if anything ran again.
    written = {path: path.read_bytes() for path in tmp_path.glob("*/*/*.jsonl")}
    command += ["--rows=sbmtl,all_embed"]
    assert subprocess.check_output(command, text=True, encoding="utf-8") == tables
    assert written == {path: path.read_bytes() for path in tmp_path.glob("*/*/*.jsonl")}
    other = tmp_path / "other"
    refused = subprocess.run([*command, f"--source={other}"], capture_output=True, text=True)
    assert refused.returncode and "holds a different run" in refused.stderr


def test_a_researchers_own_head_trains_and_evaluates(anyway_file, tmp_path):
    data = tiny.write_classes(tmp_path / "data", count=21)
    assert own_head.run(data, data, tmp_path, anyway_file)["accuracy"] > 80
    head = load_model(tmp_path / "model", parts=[own_head.WeightedSum]).weights["head"]
    assert head["resnet_probe"] > 2


@pytest.mark.parametrize(("name", "width"), [("paper", 64), ("smoke", 64), ("two_cores", 32)])
def test_the_flagfiles_train_the_papers_model(name, width):
    config = from_flagfile(TrainConfig, tiny.ROOT / f"experiments/configs/{name}.flags")
    pipeline, paper = make_pipeline(config)[0], make_pipeline(TrainConfig(width=width))[0]
    assert (pipeline.branches, pipeline.head) == (paper.branches, paper.head)
