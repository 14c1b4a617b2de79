"""Several methods and sets at once, episodes as files, ranges, and longer runs."""

import csv
import json
import shutil

import numpy as np
import pytest

from sbmtl_jax import EpisodeConfig, EvaluateConfig, compare, evaluate, open_images, paired_table
from sbmtl_jax.cli.main import main
from sbmtl_jax.data.episodes import EpisodeSampler
from sbmtl_jax.data.sets import join_domains
from sbmtl_jax.method.registry import METHODS
from sbmtl_jax.runtime.runner import Runner
from tests import tiny

EPISODES = ("--ways=3", "--shots=2", "--queries=4")
CONFIG = EvaluateConfig(episode=EpisodeConfig(3, 2, 4), episodes=3)


def rows_of(out):
    with (out / "episodes.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def results_of(out):
    return json.loads((out / "results.json").read_bytes())


def run(folder, model, out, *flags):
    return main(["evaluate", f"--data={folder}", f"--model={model}", f"--out={out}", *flags])


@pytest.fixture(scope="module")
def ranged(folder, anyway_file, tmp_path_factory):
    out = tmp_path_factory.mktemp("ranged")
    flags = ["--ways=2-4", "--shots=1-3", "--queries=4", "--episodes=9", "--save_logits"]
    assert run(folder, anyway_file, out, "--method=simpleshot", *flags) == 0
    return out


def test_the_csv_and_the_logits_recompute_the_figure(ranged):
    queries = [row for row in rows_of(ranged) if row["role"] == "query"]
    assert all(row["image"].startswith(row["label"]) for row in queries)
    episodes = np.array([int(row["episode"]) for row in queries])
    right = np.array([row["label"] == row["predicted"] for row in queries])
    accuracies = [100 * right[episodes == i].mean() for i in range(9)]
    np.testing.assert_allclose(results_of(ranged)["episode_accuracies"], accuracies)
    assert set(np.bincount(episodes)) == {8, 12, 16}
    saved = np.load(ranged / "logits.npz")
    best = saved["classes"][saved["episode"], saved["logits"].argmax(axis=1)]
    assert best.tolist() == [row["predicted"] for row in queries]


def test_listed_episodes_give_the_same_answers_padded_or_alone(
    folder, anyway_file, ranged, tmp_path
):
    flags = ("--method=simpleshot", f"--episodes_from={ranged / 'episodes.csv'}")
    assert run(folder, anyway_file, tmp_path / "all", *flags) == 0
    assert rows_of(tmp_path / "all") == rows_of(ranged)

    first = [row for row in rows_of(ranged) if row["episode"] == "0"]
    lines = ["Image;Role;Episode", *(f"{row['image']};{row['role']};a" for row in first)]
    (tmp_path / "one.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    flags = ("--method=simpleshot", f"--episodes_from={tmp_path / 'one.csv'}")
    assert run(folder, anyway_file, tmp_path / "one", *flags) == 0
    for alone, padded in zip(rows_of(tmp_path / "one"), first, strict=True):
        assert alone["predicted"] == padded["predicted"]
        assert float(alone["confidence"] or 0) == pytest.approx(
            float(padded["confidence"] or 0), abs=2e-3
        )


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("0,query,class0/00.png,", "already has 'class0/00.png'"),
        ("0,query,class2/00.png,", "no support image of this class"),
        ("0,query,class0/01.png,class1", "labels 'class0/01.png' as 'class0'"),
        ("0,query,nothing.png,", "has no image 'nothing.png'"),
        ("0,test,class0/01.png,", "use support or query"),
        ("1,query,class0/01.png,", "needs a query"),
    ],
)
def test_a_wrong_list_is_refused(folder, anyway_file, tmp_path, capsys, last, message):
    lines = ["episode,role,image,label", "0,support,class0/00.png,", "0,support,class1/00.png,"]
    (tmp_path / "list.csv").write_text("\n".join([*lines, last]))
    assert run(folder, anyway_file, tmp_path / "out", f"--episodes_from={tmp_path}/list.csv") == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_more_episodes_extend_a_run_and_fewer_are_refused(folder, anyway_file, tmp_path, capsys):
    def evaluated(name, count):
        flags = ("--method=simpleshot", *EPISODES, f"--episodes={count}")
        return run(folder, anyway_file, tmp_path / name, *flags)

    assert evaluated("grown", 2) == 0
    before = (tmp_path / "grown/episodes.jsonl").read_bytes()
    assert evaluated("grown", 5) == evaluated("whole", 5) == 0
    assert (tmp_path / "grown/episodes.jsonl").read_bytes().startswith(before)
    assert rows_of(tmp_path / "grown") == rows_of(tmp_path / "whole")
    assert evaluated("grown", 3) == 2 and "episodes is 5 and not 3" in capsys.readouterr().err


def test_methods_and_sets_are_compared_on_the_same_episodes(folder, anyway_file, tmp_path, capsys):
    other = shutil.copytree(folder, tmp_path / "one,two")
    flags = ("--method=logistic,simpleshot", *EPISODES, "--episodes=3")
    assert run(f"{folder},{other}", anyway_file, tmp_path / "out", *flags) == 0
    table = capsys.readouterr().out
    assert table.count("SimpleShot") == 3 and "mean of 2" in table
    assert table == (tmp_path / "out/comparison.md").read_text(encoding="utf-8")
    first, second = (results_of(tmp_path / "out/one_two" / x) for x in ("logistic", "simpleshot"))
    assert first["fingerprints"]["episodes"] == second["fingerprints"]["episodes"]
    assert f"{second['accuracy'] - first['accuracy']:+.1f}".replace("-", "−")[1:] in table


def test_frozen_feature_methods_all_learn_and_share_one_adaptation(folder, tmp_path, monkeypatch):
    of_their_own_model = ("protonet_fwt", "ft_last1", "transft", "linear_mtl", "sbmtl", "ims_f")
    methods = [name for name in METHODS if name not in of_their_own_model]
    calls, adapt = [], Runner.adapt
    monkeypatch.setattr(Runner, "adapt", lambda *x: calls.append(x[0]) or adapt(*x))
    comparison = compare(CONFIG, open_images(folder), tiny.anyway_model(), methods, tmp_path)
    assert len(set(calls)) == 1
    assert all(comparison["data"][name]["accuracy"] > 55 for name in methods)
    assert all(METHODS[name].title in paired_table(comparison) for name in methods)
    config = EvaluateConfig(episode=CONFIG.episode, episodes=3, method="bdcspn")
    evaluate(config, open_images(folder), tiny.anyway_model(), tmp_path / "alone")
    assert rows_of(tmp_path / "alone") == rows_of(tmp_path / "data/bdcspn")


def test_an_episode_comes_from_one_set_and_spans_the_ranges(folder):
    data = join_domains({"a": open_images(folder), "b": open_images(folder)})
    episodes = list(map(EpisodeSampler(data, EpisodeConfig((2, 9), (1, 20), 4), 0), range(200)))
    assert {frozenset(data.domains[c] for c in e.classes) for e in episodes} == {
        frozenset("a"),
        frozenset("b"),
    }
    assert {e.shape.ways for e in episodes} == set(range(2, 7))
    assert {e.shape.support // e.shape.ways for e in episodes} == set(range(1, 9))
