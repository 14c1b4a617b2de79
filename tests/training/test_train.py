import dataclasses
import signal
import time

import jax
import numpy as np
import pytest

from sbmtl_jax import files
from sbmtl_jax.cli.flags import from_flagfile
from sbmtl_jax.cli.main import main
from sbmtl_jax.config import TrainConfig
from sbmtl_jax.data.sources import open_images
from sbmtl_jax.errors import Diverged
from sbmtl_jax.runtime import devices
from sbmtl_jax.runtime.model_file import load_model
from sbmtl_jax.training.train import train
from sbmtl_jax.training.trainer import Trainer
from tests import tiny

# SGD inside, so that different orders of summation stay within rounding. Three episodes a step
# do not divide among two or four devices.
META = (tiny.MINIATURE, "--ways=3", "--stages=meta", "--inner_optimizer=sgd", "--inner_epochs=2")
META += (
    "--episodes_per_step=3",
    "--meta_steps=12",
    "--checkpoint_seconds=0",
)
# With weights that stay put, rounding cannot grow from step to step.
STILL = "--learning_rate=0"
FLOAT64 = {"JAX_ENABLE_X64": "1"}


def arguments(folder, out, *more):
    return ["train", *META, f"--data={folder}", f"--out={out}", *more]


def wait_for_checkpoint(process, out):
    while not any(path.name.isdigit() for path in out.glob("checkpoints/meta/*")):
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.01)


@pytest.fixture(scope="module")
def unbroken(folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    assert main(arguments(folder, out)) == 0
    return out


@pytest.fixture(scope="module")
def exact(unbroken, tmp_path_factory):
    """Flags for a model in float64. In float32, rounding carries some inputs across a kink."""
    model = load_model(unbroken)
    model = model._replace(weights=jax.tree.map(lambda x: x.astype(float), model.weights))
    return (
        STILL,
        "--precision=float32",
        f"--model={tiny.saved(model, tmp_path_factory.mktemp('exact'))}",
    )


@pytest.fixture(scope="module")
def one_device(folder, exact, tmp_path_factory):
    out = tmp_path_factory.mktemp("one_device")
    tiny.finish(tiny.start(*arguments(folder, out, *exact), **FLOAT64))
    return first_moment(out)


def first_moment(out):
    """Adam's running mean of the meta-gradient, from the last checkpoint."""
    import orbax.checkpoint as ocp

    checkpointer, path = ocp.PyTreeCheckpointer(), out / "checkpoints/meta/12/default"
    shapes = checkpointer.metadata(path).item_metadata.tree
    on_host = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), shapes)
    return checkpointer.restore(path, restore_args=on_host)["adam"][0]["mu"]


def test_a_run_killed_with_sigkill_ends_as_one_never_stopped(folder, unbroken, tmp_path, capsys):
    process = tiny.start(*arguments(folder, tmp_path))
    wait_for_checkpoint(process, tmp_path)
    process.send_signal(signal.SIGSTOP)
    assert main(arguments(folder, tmp_path)) == 2
    assert "Another run is writing" in capsys.readouterr().err
    process.kill()
    tiny.finish(process, -signal.SIGKILL)
    assert not (tmp_path / "model.safetensors").exists()
    assert main(arguments(folder, tmp_path)) == 0
    np.testing.assert_equal(load_model(tmp_path).weights, load_model(unbroken).weights)


def test_four_devices_save_on_sigterm_and_one_resumes_to_the_same_gradient(
    folder, exact, one_device, tmp_path
):
    command = arguments(folder, tmp_path, *exact)
    process = tiny.start(*command, JAX_NUM_CPU_DEVICES="4", **FLOAT64)
    while (
        not (tmp_path / "checkpoints/meta/7").exists()
        and not (tmp_path / "checkpoints/meta/8").exists()
    ):
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.005)
    process.terminate()
    assert "Saved meta step" in tiny.finish(process, 128 + signal.SIGTERM)[1]
    tiny.finish(tiny.start(*command, **FLOAT64))
    tiny.assert_close(first_moment(tmp_path), one_device, 1e-8)


def test_two_processes_give_the_gradient_of_one(folder, exact, one_device, tmp_path):
    tiny.two_processes(*arguments(folder, tmp_path, *exact), **FLOAT64)
    tiny.assert_close(first_moment(tmp_path), one_device, 1e-8)
    assert len(files.read_lines(tmp_path / "metrics.jsonl")) == 1


def test_a_different_run_is_refused_and_nothing_is_overwritten(folder, unbroken, capsys):
    before = {path: path.read_bytes() for path in unbroken.rglob("*") if path.is_file()}
    assert main([*arguments(folder, unbroken), "--seed=1"]) == 2
    assert "whose seed is 0 and not 1" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in unbroken.rglob("*") if path.is_file()}


def supervised(**changes):
    config = from_flagfile(TrainConfig, tiny.MINIATURE.partition("=")[2], stages=("supervised",))
    return dataclasses.replace(
        config, episode=dataclasses.replace(config.episode, ways=3), **changes
    )


def test_training_learns_and_validates_on_held_out_classes(folder, tmp_path):
    config = supervised(
        supervised_steps=200,
        batch_size=16,
        learning_rate=0.02,
        validation_episodes=4,
        validations=1,
    )
    model = train(config, open_images(folder), tmp_path)
    first, *_, last = files.read_lines(tmp_path / "metrics.jsonl")
    assert last["loss"] < 0.8 * first["loss"] and last["validation_accuracy"] > 50
    assert model.weights["encoders"]["supervised"]["statistics"]["stem"]["norm"]["mean"].any()


def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(folder, tmp_path):
    config = supervised(supervised_steps=20, learning_rate=1e30, checkpoint_seconds=0)
    with pytest.raises(Diverged, match=r"NaN at step \d+") as caught:
        train(config, open_images(folder), tmp_path)
    (kept,) = (tmp_path / "checkpoints/supervised").iterdir()
    assert f"at step {int(kept.name) + 1}," in str(caught.value)
    assert not (tmp_path / "model.safetensors").exists()


def test_the_stages_before_a_nan_can_be_taken_up(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    both = ("--stages=supervised,meta", "--inner_learning_rate=1e38")
    assert main(arguments(folder, "~/first", *both)) == 1
    remedy = [f"--model={tmp_path / 'first/after_supervised.safetensors'}", "--stages=meta"]
    assert " ".join(remedy) in capsys.readouterr().err
    assert main(arguments(folder, "~/second", *remedy, "--width=8")) == 2
    assert main(arguments(folder, "~/second", *remedy, "--inner_learning_rate=0.01")) == 0
    before, after = (load_model(tmp_path / x) for x in (remedy[0].partition("=")[2], "second"))
    np.testing.assert_equal(*(m.weights["encoders"]["supervised"] for m in (before, after)))
    assert after.pipeline.branches[0].loop.learning_rate == 0.01


def test_the_any_way_gnn_trains_on_varied_episodes(folder, tmp_path):
    config = supervised(stages=("head",), head_episodes=6, head_steps=300, learning_rate=0.01)
    config = dataclasses.replace(config, episodes_per_step=4, cosine_decay=True)
    trained = train(config, open_images(folder), tmp_path, model=tiny.anyway_model().pipeline)
    first, *_, last = files.read_lines(tmp_path / "metrics.jsonl")
    assert (
        last["loss"] < first["loss"]
        and trained.weights["head"]["update"]["Dense_2"]["kernel"].any()
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--method=fast", "--width=8"], "--width does nothing with --method=fast"),
        (["--method=fast", "--rates_steps=8"], "--rates_steps does nothing without the rates"),
        (["--method=fast", "--inner_epochs=2"], "--inner_epochs does nothing for a model with no"),
        (["--method=protonet", "--episodic_steps=8"], "without the episodic stage"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(hub, folder, tmp_path, capsys, flags, message):
    assert main(["train", f"--data={folder}", f"--out={tmp_path}", *flags]) == 2
    assert message in capsys.readouterr().err


def test_a_model_records_only_the_settings_that_made_it(unbroken):
    training = load_model(unbroken).training
    assert training["meta_steps"] == 12 and not {"head_steps", "batch_size"} & set(training)


def test_neither_the_steps_in_a_dispatch_nor_where_the_images_lie_change_the_weights(
    folder, tmp_path, monkeypatch
):
    config, data = supervised(supervised_steps=7, episodes_per_step=2), open_images(folder)
    dispatches, run = [], Trainer.run
    monkeypatch.setattr(Trainer, "run", lambda *x: dispatches.append(x[1].count[0]) or run(*x))
    config = dataclasses.replace(config, precision="float32")
    together = train(config, data, tmp_path / "together")
    assert dispatches == [7]
    monkeypatch.setattr(devices, "resident_bytes", lambda: 0)
    apart = train(dataclasses.replace(config, checkpoint_seconds=0), data, tmp_path / "apart")
    assert dispatches == [7] + [1] * 7
    tiny.assert_close(apart.weights, together.weights, 1e-3)


def test_devices_and_processes_share_the_head_stage(folder, anyway_file, tmp_path):
    flags = ["train", f"--model={anyway_file}", f"--data={folder}", "--ways=3", "--queries=2"]
    flags += ["--head_episodes=5", "--head_steps=3", "--episodes_per_step=4", "--precision=float32"]
    flags += ["--validation_episodes=0", "--learning_rate=0"]
    tiny.two_processes(
        *flags, f"--out={tmp_path / 'many'}", JAX_NUM_CPU_DEVICES="2", SBMTL_CACHE_GB="0"
    )
    assert main([*flags, f"--out={tmp_path / 'one'}"]) == 0
    many, one = (files.read_lines(tmp_path / name / "metrics.jsonl") for name in ("many", "one"))
    assert many[0]["loss"] == pytest.approx(one[0]["loss"], rel=0.01)
