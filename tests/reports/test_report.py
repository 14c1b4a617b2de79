import json
import re
import subprocess
import sys

import pytest
from PIL import Image

from sbmtl_jax.cli.main import main
from sbmtl_jax.errors import InputError
from sbmtl_jax.reports import figure, published, report
from sbmtl_jax.reports.runs import find_runs


@pytest.fixture
def tables(tmp_path, monkeypatch):
    """Reports on the saved runs, without the slow figure. Returns each section by its heading."""
    monkeypatch.setattr(report, "write_figure", lambda *_: None)

    def write():
        text = report.write_report([tmp_path / "runs"], tmp_path / "out")
        return dict(re.findall(r"^## ([^:\n]+).*?\n(.*?)(?=^## |\Z)", text, re.M | re.S))

    return write


def rows(section, containing=""):
    lines = [line for line in section.splitlines() if line[:1] == "|" and containing in line]
    return [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines]


@pytest.mark.parametrize(("method", "mean"), [("SB-MTL", 72.13), ("SB-MTL (Aug)", 74.06)])
def test_quoted_cells_give_the_averages_in_the_papers_text(method, mean):
    means = [published.mean_accuracy(method, tuple(published.TARGETS), n) for n in published.SHOTS]
    assert sum(means) / 3 == pytest.approx(mean, abs=0.01)


def test_our_row_is_under_the_quoted_one_with_missing_cells_blank(save_results, tables):
    save_results("five")
    save_results("twenty", [90.0, 92.0], shots=20, model="another.safetensors")
    found = tables()
    quoted, ours = rows(found["Table 1"], "SB-MTL")[:2]
    assert quoted[:3] == ["SB-MTL ‡", "quoted", "85.93 ± 0.68"]
    assert ours[:4] == ["SB-MTL", "**ours**", "80.00 ± 11.32", "91.00 ± 1.96"]
    assert ours[4:] == ["", "", "", "", "3, 2", "64", "ResNet-10"]
    assert rows(found["Table 3"], "ours")[0][2:6] == ["", "8.12 ± 0.40", "", ""]
    assert rows(found["Table 4"], "ours")[0][3] == "50.00 ± 2.00"


def test_every_table_marks_label_groups_and_names_its_departures(save_results, tables):
    save_results("blind", method="linear_mtl")
    save_results("grouped", grouping="by_label", pretrained=True)
    found = tables()
    del found["Figure 3"]
    assert len(found) == 7
    for section in found.values():
        grouped = rows(section, "groups by label")
        assert grouped and all("READS QUERY LABELS" in " ".join(row) for row in grouped)
        assert {"Episodes", "Pixels", "Encoder"} <= set(rows(section)[0])
        assert "Not the paper's protocol: EuroSAT is not the full set" in section
        assert "a pretrained encoder" in section


def test_the_papers_protocol_draws_no_warning(save_results, tables):
    save_results("full", classes=[*"0123456789"], images=27_000, image_size=224)
    assert "Not the paper's protocol" not in "".join(tables().values())


def test_runs_in_one_cell_get_rows_of_their_own(save_results, tables):
    save_results("a", [10.0])
    save_results("b", [20.0])
    save_results("c", [30.0], seed=1)
    save_results("d", [40.0], image_size=84)
    save_results("e", [50.0], label="SB-MTL, before meta-training")
    assert {row[-1] for row in rows(tables()["Every run"])[2:]} == {f"{x}.json" for x in "abcde"}
    assert [(row[0], row[2]) for row in rows(tables()["Table 1"], "ours")] == [
        ("SB-MTL, seed=0, repeat 1", "10.00"),
        ("SB-MTL, seed=0, repeat 2", "20.00"),
        ("SB-MTL, seed=1", "30.00"),
        ("SB-MTL", "40.00"),
        ("SB-MTL, before meta-training", "50.00"),
    ]


def test_only_runs_on_the_same_episodes_are_paired(save_results, tables):
    save_results("linear", [70.0, 80.0], method="linear_mtl")
    save_results("gnn", [71.0, 83.0])
    save_results("other", [71.0, 83.0], fingerprint="e2", method="protonet")
    header, _, *lines = rows(tables()["Paired differences"])
    assert header[2] == "− Linear MTL"
    assert {line[0]: line[2] for line in lines} == {
        "ProtoNet": "not paired: other episodes",
        "Linear MTL": "",
        "SB-MTL": "+2.00 ± 1.96",
    }


def test_runs_that_share_no_episodes_with_the_baselines_get_their_own(save_results, tables):
    for seed in range(5):
        save_results(f"linear{seed}", method="linear_mtl", seed=seed, fingerprint=f"s{seed}")
    save_results("base", [90.0, 90.0], method=None, model="base")
    save_results("fast", [80.0, 80.0], method=None, model="fast")
    assert "-10.00 ± 0.00" in rows(tables()["Paired differences"], "fast")[0]


def test_the_grouping_study(save_results, tables):
    save_results("random", [60.0], grouping="random", trained_on_label_groups=True)
    save_results("label", [90.0], grouping="by_label", trained_on_label_groups=True)
    save_results("single", [81.0])
    save_results("linear", [80.0], method="linear_mtl")
    lines = rows(tables()["The grouping study"])[2:]
    assert [line[2] for line in lines] == ["80.00", "81.00", "90.00", "60.00"]
    assert lines[0][0] == "no GNN" and "trained on label groups" in lines[3][1]


def test_other_data_is_listed_without_the_papers_tables(tmp_path, save_results, tables):
    changes = {"benchmark": None, "name": "<b>a|b\n", "method": None, "model": "base"}
    save_results("deep/results", **changes, query_mix="dirichlet", ways=3)
    found = tables()
    assert list(found) == ["Accuracy", "Every run"]
    assert rows(found["Every run"])[2][:5] == [r"\<b\>a\|b", "base", "3", "5", "dirichlet(2)"]
    assert [row.values for row in figure.chart(find_runs([tmp_path])).rows] == [[80.0]]


def test_the_figure_averages_every_row_over_the_same_targets(tmp_path, save_results):
    save_results("a", [80.0], grouping="by_label")
    save_results("b", [50.0], grouping="by_label", benchmark="isic")
    save_results("c", [99.0], method="transft")
    drawn = figure.chart(find_runs([tmp_path]))
    bars = {row.name: row for row in drawn.rows}
    assert drawn.panels[0] == "5 shots\nEuroSAT, ISIC"
    assert bars["SB-MTL ‡"].values[0] == pytest.approx((85.93 + 50.68) / 2)
    assert bars["TransFT (64 px)"].values == [None] * 3
    grouped = bars["SB-MTL, groups by label (64 px) READS QUERY LABELS"]
    assert (grouped.kind, grouped.values) == (figure.READS_LABELS, [65.0, None, None])


def test_finds_each_result_once_and_passes_over_other_json(tmp_path, save_results):
    path = save_results("one/results")
    path.with_name("run.json").write_text('{"format": 1}')
    path.with_name("notes.json").write_text("{")
    assert len(find_runs([tmp_path, path.parent, path])) == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not a whole results file"),
        ("[]", "not a whole results file"),
        (json.dumps({"format": 1, "episode_accuracies": []}), "not a whole results file"),
        (json.dumps({"format": 2, "episode_accuracies": []}), "has results format 2"),
    ],
)
def test_names_a_bad_results_file(tmp_path, content, message):
    (tmp_path / "results.json").write_text(content)
    with pytest.raises(InputError, match=f"results.json.*{message}"):
        find_runs([tmp_path])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["runs"], "--out is missing"),
        (["--out=out"], "No folder was given"),
        (["absent", "--out=out"], "There is no folder absent"),
        (["runs", "empty", "--out=out"], "empty holds no results"),
        (["runs", "--out=runs/a.json"], "is a file"),
    ],
)
def test_the_command_explains_mistakes(
    tmp_path, save_results, monkeypatch, capsys, arguments, message
):
    save_results("a")
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path)
    assert main(["report", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_the_command_prints_the_tables_and_draws_the_figure(tmp_path, save_results, capsys):
    folder = save_results("a", label=r"$\unknown$ 猫").parent
    assert main(["report", str(folder), f"--out={tmp_path / 'out'}"]) == 0
    assert capsys.readouterr().out == (tmp_path / "out" / "tables.md").read_text(encoding="utf-8")
    with Image.open(tmp_path / "out" / "figure.png") as image:
        assert image.format == "PNG"


def test_the_pages_import_neither_jax_nor_matplotlib():
    code = (
        "import sys; from sbmtl_jax.reports import evaluation_page, prediction_page; "
        "sys.exit(bool({'jax', 'matplotlib'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_command_keeps_a_file_that_it_did_not_write(tmp_path, save_results):
    (tmp_path / "figure.png").write_text("mine")
    assert main(["report", str(save_results("a")), f"--out={tmp_path}"]) == 2
    assert (tmp_path / "figure.png").read_text() == "mine" and not (tmp_path / "tables.md").exists()
