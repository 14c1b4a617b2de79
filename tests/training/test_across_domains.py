"""Pretrained encoders on several sets, and what a run keeps and reports."""

import dataclasses

import jax
import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

from sbmtl_jax import EpisodeConfig, TrainConfig, files, load_model, open_images, train
from sbmtl_jax.cli.main import main
from tests import tiny

VIT = tiny.ROOT / "tests/released/encoders/released/dinov2"
CONFIG = TrainConfig(
    episode=EpisodeConfig(3, 2, 2),
    method="protonet",
    **{"image_size": 16, "depths": (1, 1), "width": 4, "meta_steps": 6, "learning_rate": 0.03},
    **{"validation_episodes": 6, "validations": 3},
)


def test_a_transformers_last_blocks_meta_train_with_a_domain_held_out(tmp_path):
    sets = ",".join(str(tiny.write_classes(tmp_path / n, 3, 6, i)) for i, n in enumerate("abc"))
    flags = [f"--data={sets}", f"--validation_data={tmp_path / 'c'}", f"--encoders={VIT}"]
    flags += ["--ways=3", "--shots=1-2", "--queries=2", "--image_size=28", "--inner_epochs=2"]
    flags += ["--meta_steps=3", "--validation_episodes=2", "--validations=1", "--second_order"]
    assert main(["train", "--method=sbmtl", *flags, f"--out={tmp_path / 'out'}"]) == 0
    (line,) = files.read_lines(tmp_path / "out/metrics.jsonl")
    assert np.isfinite(line["loss"]) and "validation_accuracy" in line
    trained, start = load_model(tmp_path / "out"), load_model("fast", encoders=VIT)
    np.testing.assert_equal(*(m.weights["encoders"]["vit"]["params"] for m in (trained, start)))
    offset = trained.weights["branches"]["learned"]["offset"]
    assert offset["norm"]["scale"].any() and all(
        np.isfinite(x).all() for x in jax.tree.leaves(offset)
    )


def scalars(folder, tag):
    """A record is a length, a checksum, an event and another checksum."""
    found = {}
    for path in folder.iterdir():
        content = path.read_bytes()
        while content:
            end = 12 + int.from_bytes(content[:8], "little")
            event, content = Event.FromString(content[12:end]), content[end + 4 :]
            found.update((event.step, x.simple_value) for x in event.summary.value if x.tag == tag)
    return found


def test_a_run_keeps_its_best_weights_reports_each_line_and_can_be_extended(folder, tmp_path):
    data, heard = open_images(folder), []
    held_out = {name: open_images(tiny.write_classes(tmp_path / name, 3)) for name in "ab"}
    train(CONFIG, data, tmp_path / "grown", held_out, callback=heard.append)
    longer = dataclasses.replace(CONFIG, meta_steps=8, validations=4)
    grown = train(longer, data, tmp_path / "grown", held_out, callback=heard.append)
    np.testing.assert_equal(
        grown.weights, train(longer, data, tmp_path / "whole", held_out).weights
    )

    assert heard == files.read_lines(tmp_path / "grown/metrics.jsonl")
    accuracies = {line["step"]: line["validation_accuracy"] for line in heard}
    assert list(accuracies) == [2, 4, 6, 8] and "validation_accuracy/b" in heard[0]
    events = scalars(tmp_path / "grown/tensorboard/meta", "validation_accuracy")
    assert events == pytest.approx(accuracies)
    best = load_model(tmp_path / "grown/best.safetensors").training
    assert best["step"] == max(accuracies, key=accuracies.get)
