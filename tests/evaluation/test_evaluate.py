import dataclasses
import json
import shutil
import signal
import time

import numpy as np
import pytest
from PIL import Image

from sbmtl_jax import files
from sbmtl_jax.cli.main import main
from sbmtl_jax.config import EpisodeConfig, EvaluateConfig
from sbmtl_jax.data.episodes import EpisodeSampler
from sbmtl_jax.data.frames import Frames
from sbmtl_jax.data.sources import open_images
from sbmtl_jax.evaluation.episodes import Variant, in_pixel_order, predict_episodes
from sbmtl_jax.evaluation.evaluate import Evaluation, evaluate, evaluate_together
from sbmtl_jax.runtime import devices
from sbmtl_jax.runtime.runner import Runner
from tests import tiny

EPISODE = EpisodeConfig(ways=3, shots=2, queries=4)
CONFIG = EvaluateConfig(episode=EPISODE, episodes=3)


def reshuffled(episode):
    order = np.random.default_rng(1).permutation(len(episode.queries))
    return episode._replace(
        queries=episode.queries[order], query_labels=episode.query_labels[order]
    )


def falsified(episode):
    return episode._replace(query_labels=np.random.default_rng(1).permutation(episode.query_labels))


def logits_by_image(folder, model, change, grouping="single"):
    data = open_images(folder)
    frames, sampler = Frames(data, model.pipeline.frame_size), EpisodeSampler(data, EPISODE, 0)
    variant = Variant(model.pipeline, model.weights["head"], lambda i: change(sampler(i)), grouping)
    return np.stack(
        [
            logits[np.argsort(in_pixel_order(variant.sampler(index), frames).queries)]
            for index, (logits,) in predict_episodes(
                Runner(model, frames, range(len(data))), [variant], range(3), seed=0
            )
        ]
    )


@pytest.mark.parametrize("change", [reshuffled, falsified])
@pytest.mark.parametrize("model", [tiny.paper_model, tiny.anyway_model])
def test_no_prediction_depends_on_the_query_labels_or_their_order(folder, model, change):
    expected = logits_by_image(folder, model(), lambda episode: episode)
    np.testing.assert_array_equal(logits_by_image(folder, model(), change), expected)


def test_that_check_fails_when_graphs_are_grouped_by_label(folder):
    honest = logits_by_image(folder, tiny.paper_model(), lambda episode: episode, "by_label")
    misled = logits_by_image(folder, tiny.paper_model(), falsified, "by_label")
    assert np.abs(honest - misled).max() > 0.01


def answers(out):
    lines = files.read_lines(out / "episodes.jsonl")
    assert [line["episode"] for line in lines] == list(range(len(lines)))
    return np.array([[line["predicted"], line["confidence"]] for line in lines])


def test_sharing_an_adaptation_changes_no_result(folder, tmp_path):
    data, model = open_images(folder), tiny.paper_model()
    changes = [{"method": "sbmtl"}, {"method": "linear_mtl"}, {"grouping": "by_label"}]
    runs = [
        Evaluation(dataclasses.replace(CONFIG, **change), model, tmp_path / name)
        for name, change in zip("bca", changes, strict=True)
    ]
    results = evaluate_together(data, runs)
    evaluate(runs[1].config, data, model, tmp_path / "alone")
    np.testing.assert_array_equal(answers(tmp_path / "alone"), answers(runs[1].out))
    assert [r["reads_query_labels"] for r in results] == [False, False, True]
    assert len({r["fingerprints"]["episodes"] for r in results}) == 1


def command(folder, model, out, episodes=7):
    episode = ["--ways=3", "--shots=2", "--queries=4", f"--episodes={episodes}"]
    return ["evaluate", f"--data={folder}", f"--model={model}", f"--out={out}", *episode]


@pytest.fixture(scope="module")
def plain(folder, anyway_file, tmp_path_factory):
    out = tmp_path_factory.mktemp("plain")
    assert main(command(folder, anyway_file, out)) == 0
    return out


def test_the_results_follow_from_the_predictions(plain):
    results = json.loads((plain / "results.json").read_bytes())
    accuracies = results["episode_accuracies"]
    assert len(accuracies) == 7 and results["accuracy"] == pytest.approx(np.mean(accuracies))
    right = sum(count for truth, answer, count in results["confusion"] if truth == answer)
    assert results["accuracy"] == pytest.approx(100 * right / 84) and right > 70
    assert results["seconds_per_episode"] > 0 and results["reads_query_labels"] is False
    assert f"{results['accuracy']:.1f}" in (plain / "report.html").read_text(encoding="utf-8")


def test_four_devices_lose_and_repeat_nothing(folder, anyway_file, plain, tmp_path):
    tiny.finish(tiny.start(*command(folder, anyway_file, tmp_path), JAX_NUM_CPU_DEVICES="4"))
    np.testing.assert_allclose(answers(tmp_path), answers(plain), atol=5e-3)


def test_two_processes_give_the_predictions_of_one(folder, anyway_file, plain, tmp_path):
    tiny.two_processes(*command(folder, anyway_file, tmp_path))
    np.testing.assert_allclose(answers(tmp_path), answers(plain), atol=5e-3)


def test_a_killed_evaluation_resumes_to_the_same_results(folder, anyway_file, tmp_path):
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    process = tiny.start(*command(folder, anyway_file, killed, 200))
    while not files.read_lines(killed / "episodes.jsonl"):
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.005)
    process.kill()
    tiny.finish(process, -signal.SIGKILL)
    assert len(answers(killed)) < 200
    with (killed / "episodes.jsonl").open("a") as file:
        file.write('{"episode": ')
    assert [main(command(folder, anyway_file, out, 200)) for out in (killed, whole)] == [0, 0]
    np.testing.assert_allclose(answers(killed), answers(whole), atol=1e-3)


def test_augmentation_changes_the_adaptation_and_is_keyed(folder, paper_file, tmp_path):
    for name, flag in (("first", "--augment"), ("again", "--augment"), ("none", "--noaugment")):
        assert main([*command(folder, paper_file, tmp_path / name, 2), flag]) == 0
    np.testing.assert_array_equal(answers(tmp_path / "first"), answers(tmp_path / "again"))
    assert (answers(tmp_path / "first") != answers(tmp_path / "none")).any()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data=another"], "--data is given 2 times"),
        (["--episodes=1000000000"], "the limit is 100,000"),
        (["--image_size=100000"], "the limit is 1,024"),
        (["--window=0,4095"], "there are none; drop it"),
        (["--shots=9"], "'class0' has 12 images and an episode needs 13"),
        (["--ways=4"], "takes exactly 3 classes"),
        (["--grouping=by_label", "--query_mix=dirichlet"], "needs as many queries"),
        (["--grouping=by_label", "--transductive=false"], "drop --transductive=false"),
        (["--dirichlet_alpha=1"], "does nothing without"),
        (["--method=protonet_fwt"], "needs a model from"),
        (["--model=nothing"], "no model nothing"),
        (["--shot=1"], "Did you mean: shots"),
        (["--method=svm"], "use simpleshot, logistic"),
        (["--method=transft", "--transductive=false"], "lets queries inform each other"),
        (["--encoders=a/b"], "works only on its own encoders"),
        (["--episodes=0"], "at least 1"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(
    folder, paper_file, tmp_path, capsys, flags, message
):
    assert main([*command(folder, paper_file, tmp_path / "out"), *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not (tmp_path / "out").exists()


def test_changed_and_unreadable_images_stop_the_run(folder, anyway_file, plain, tmp_path, capsys):
    data, out = shutil.copytree(folder, tmp_path / "data"), shutil.copytree(plain, tmp_path / "out")
    image = open_images(data).images[EpisodeSampler(open_images(data), EPISODE, 0)(6).queries[0]]
    Image.new("RGB", (16, 16)).save(image)
    assert main(command(data, anyway_file, out)) == 2
    assert "holds a different run, whose pixels" in capsys.readouterr().err
    image.write_bytes(image.read_bytes()[:40])
    assert main(command(data, anyway_file, tmp_path / "new")) == 2
    assert str(image) in capsys.readouterr().err and not (tmp_path / "new").exists()


def test_exact_copies_count_once_and_near_ones_are_reported(folder, anyway_file, plain, tmp_path):
    data = shutil.copytree(folder, tmp_path / "data")
    for path in list(data.glob("*/0[0-4].png")):
        shutil.copy(path, path.with_stem(f"copy of {path.stem}"))
    assert main(command(data, anyway_file, tmp_path / "exact")) == 0
    np.testing.assert_array_equal(answers(tmp_path / "exact"), answers(plain))
    assert json.loads((tmp_path / "exact/results.json").read_bytes())["copies"]["exact"] == 30

    for path in data.glob("*/copy*"):
        Image.open(path).point(lambda x: x + 1).save(path)
    assert main(command(data, anyway_file, tmp_path / "near")) == 0
    copies = json.loads((tmp_path / "near/results.json").read_bytes())["copies"]
    assert copies["exact"] == 0 and copies["near"] > 10
    assert ["class1/00.png", "class1/copy of 00.png"] in copies["examples"]


def test_results_name_no_folder_of_this_machine(plain, tmp_path_factory):
    for name in ("results.json", "report.html", "run.json"):
        assert str(tmp_path_factory.getbasetemp()).encode() not in (plain / name).read_bytes()


@pytest.mark.parametrize("model", [tiny.paper_model, tiny.anyway_model])
def test_each_image_is_decoded_once_whether_or_not_the_set_fits_on_the_device(
    folder, model, tmp_path, monkeypatch
):
    reads, read = [], Frames._read
    monkeypatch.setattr(Frames, "_read", lambda *x: reads.append(x[1]) or read(*x))
    evaluate(CONFIG, open_images(folder), model(), tmp_path / "resident")
    monkeypatch.setattr(devices, "resident_bytes", lambda: 0)
    evaluate(CONFIG, open_images(folder), model(), tmp_path / "sent")
    assert sorted(reads) == sorted([*range(72)] * 2)
    np.testing.assert_allclose(
        answers(tmp_path / "sent"), answers(tmp_path / "resident"), atol=5e-3
    )
