import csv
import shutil
import subprocess
import sys

import pytest

from sbmtl_jax.classifier import folder as labelling
from sbmtl_jax.classifier.journal import journal
from sbmtl_jax.classifier.labeller import Labeller
from sbmtl_jax.cli.main import main
from tests import tiny


@pytest.fixture
def job(folder, anyway_file, tmp_path, monkeypatch):
    """A folder to work in, and the flags that label its images."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder, "labelled", ignore=shutil.ignore_patterns("0[4-9]*", "1*"))
    tiny.write_classes(tmp_path / "new", count=20, seed=1)
    return [
        "predict",
        "--support=labelled",
        "--query=new",
        f"--model={anyway_file}",
        "--out=out.csv",
    ]


def asking(job, query):
    return [f"--query={query}" if flag == "--query=new" else flag for flag in job]


def rows(path="out.csv"):
    with open(path, encoding="utf-8", newline="") as file:  # noqa: PTH123
        return list(csv.DictReader(file))


def test_predict_labels_a_tree_and_fit_then_predict_agrees(job, tmp_path, capsys):
    assert main(job) == 0
    found, classes = rows(), [f"p_class{i}" for i in range(6)]
    rest = ["unfamiliar", "error", "unfamiliarity", "labelled"]
    assert list(found[0]) == ["path", "label", "confidence", *classes, *rest]
    assert len(found) == 120 and sum(row["label"] in row["path"] for row in found) > 105
    assert all(row["confidence"] == row[f"p_{row['label']}"] for row in found)
    assert "Balanced accuracy" in capsys.readouterr().out

    assert main(["fit", job[1], job[3], "--out=saved"]) == 0
    shutil.rmtree("labelled")
    assert main(["predict", "--classifier=saved", "--query=new", "--out=out.csv"]) == 0
    assert rows() == found
    assert (
        main(["predict", "--classifier=saved", f"--query={found[50]['path']}", "--out=out.csv"])
        == 0
    )
    assert rows() == [found[50]]
    assert {path.name for path in tmp_path.iterdir()} == {
        *("new", "out.csv", "out.html", "saved"),
        *(".out.csv.sbmtl", ".out.html.sbmtl"),
    }


@pytest.mark.parametrize("mode", ["--notransductive", "--transductive"])
def test_an_unreadable_query_gets_a_row_and_a_status(job, tmp_path, capsys, mode):
    (tmp_path / "new/broken.JPG").write_bytes(b"\xff\xd8\xff")
    assert main([*job, mode]) == 3
    assert "1 of 121 images could not be read" in capsys.readouterr().err
    broken, *rest = rows()
    assert "damaged" in broken["error"] and not broken["label"]
    assert len(rest) == 120 and all(row["label"] and not row["error"] for row in rest)


@pytest.mark.parametrize("mode", ["--notransductive", "--transductive"])
def test_an_interrupted_run_keeps_the_old_output_and_resumes(job, tmp_path, monkeypatch, mode):
    monkeypatch.setattr("sbmtl_jax.classifier.labeller.GRAPH_SIZES", (80,))
    assert main([*job, mode]) == 0
    before, put, label = (tmp_path / "out.csv").read_bytes(), labelling.Journal.put, Labeller.label
    answered = []

    def interrupt_after_sixty(self, key, answer):
        if len(answered) == 60:
            raise KeyboardInterrupt
        answered.append(put(self, key, answer))

    with monkeypatch.context() as patch:
        patch.setattr(labelling.Journal, "put", interrupt_after_sixty)
        assert main([*job, mode]) == 130
    assert (tmp_path / "out.csv").read_bytes() == before

    outcomes = []
    monkeypatch.setattr(Labeller, "label", lambda *a: outcomes.extend(label(*a)) or outcomes)
    (tmp_path / "out.csv").unlink()
    assert main([*job, mode]) == 0
    assert len(outcomes) == 60 and (tmp_path / "out.csv").read_bytes() == before


def test_two_runs_cannot_share_an_output(job, tmp_path, capsys):
    with journal(tmp_path / "out.csv"):
        assert main(job) == 2
    assert "Another run is writing" in capsys.readouterr().err


def test_names_never_become_formulas(job, tmp_path):
    for old, new in (
        ("labelled/class0", "labelled/=1+1"),
        ("labelled/class1", "labelled/-1"),
        ("new", "@new"),
    ):
        (tmp_path / old).rename(new)
    assert main(asking(job, "@new")) == 0
    found = rows()
    assert {"'=1+1", "-1"} < {row["label"] for row in found} and "p_=1+1" in found[0]
    assert all(
        row["path"].startswith("./@new") and (tmp_path / row["path"]).exists() for row in found
    )


@pytest.mark.parametrize(
    ("command", "name"), [("predict", "out.csv"), ("predict", "out.html"), ("fit", "out.csv")]
)
def test_a_file_of_another_kind_is_never_replaced(job, tmp_path, capsys, command, name):
    (tmp_path / name).write_text("path,label\nmine.png,precious\n")
    assert main(job if command == "predict" else ["fit", job[1], job[4]]) == 2
    assert f"{name} exists and is not" in capsys.readouterr().err
    assert "precious" in (tmp_path / name).read_text()


def test_an_unreadable_support_image_stops_the_run(job, tmp_path, capsys):
    (tmp_path / "labelled/class2/01.png").write_bytes(b"")
    assert main(job) == 2
    assert "01.png" in capsys.readouterr().err and not (tmp_path / "out.csv").exists()


def test_a_wrong_out_is_refused_before_jax_is_imported(job, tmp_path):
    (tmp_path / "out.csv").symlink_to("out.csv")
    script = (
        "import sys; from sbmtl_jax.cli.main import main;"
        "sys.exit(main(sys.argv[1:]) != 2 or 'jax' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, *job], check=True)


def test_help_imports_no_jax():
    script = (
        "import sys; from sbmtl_jax.cli.main import COMMANDS, main;"
        "[main([name, '--help']) for name in COMMANDS]; sys.exit('jax' in sys.modules)"
    )
    assert "--transductive" in subprocess.check_output(
        [sys.executable, "-c", script], text=True, encoding="utf-8"
    )


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace('.png","class0"', '.png","class1"', 1),
        lambda text: text.replace('.png","class0"', '.png","a new class"', 1),
        lambda text: text.replace('"', ""),
        lambda text: "".join(text.splitlines(keepends=True)[:-1]),
        lambda text: text.replace(',"",', ',"ask about this one",', 1),
    ],
    ids=["corrected", "new class", "saved by a spreadsheet", "row deleted", "annotated"],
)
def test_edited_predictions_are_never_replaced(job, tmp_path, capsys, edit):
    assert main(job) == 0
    edited = edit((tmp_path / "out.csv").read_text())
    (tmp_path / "out.csv").write_text(edited)
    assert main(job) == 2
    assert "may hold your work" in capsys.readouterr().err
    assert (tmp_path / "out.csv").read_text() == edited


def test_a_run_that_labels_nothing_keeps_the_earlier_output(job, tmp_path, capsys):
    (tmp_path / "photos.zip").write_bytes(b"PK")
    assert main(asking(job, "photos.zip")) == 3
    assert main(job) == 0
    before = rows()
    assert main(asking(job, "photos.zip")) == 2
    assert "No image could be read" in capsys.readouterr().err and rows() == before


def test_the_estimate_says_which_classes_it_leaves_out(job, tmp_path, capsys):
    for path in sorted(tmp_path.glob("labelled/class0/*"))[1:]:
        path.unlink()
    assert main(job) == 0
    assert "leaves out 1 of 6 classes" in capsys.readouterr().out


def test_the_headline_and_the_suggestions_leave_out_what_is_labelled(job, tmp_path, capsys):
    shutil.copytree("labelled", "new/done")
    assert main(job) == 0
    others = [float(row["confidence"]) for row in rows() if "done" not in row["path"]]
    expected = f"Expected accuracy on this folder: {100 * sum(others) / 120:.0f}%"
    assert capsys.readouterr().out.startswith(f"{expected} (the mean confidence on its 120 ")
    suggestions = (tmp_path / "out.html").read_text().partition("<h2>Each class")[0]
    assert "new/class" in suggestions and "new/done" not in suggestions


def test_the_table_goes_to_standard_output_alone(job, tmp_path, capfdbinary):
    assert main([*job, "--out=-"]) == 0
    printed = capfdbinary.readouterr().out
    assert {path.name for path in tmp_path.iterdir()} == {"labelled", "new"}
    assert main(job) == 0 and printed == (tmp_path / "out.csv").read_bytes()


def test_a_classifier_names_no_folder_of_this_machine(job, tmp_path, tmp_path_factory):
    shutil.copy("labelled/class0/00.png", "labelled/class1/again.png")
    rows = [f"{path},{path.parent.name}" for path in tmp_path.glob("labelled/*/*")]
    (tmp_path / "new/labels.csv").write_text("\n".join(["image,label", *rows]))
    assert main(["fit", "--support=new/labels.csv", job[3], "--out=saved"]) == 0
    content = (tmp_path / "saved").read_bytes()
    assert b"class1/again.png" in content
    assert str(tmp_path_factory.getbasetemp()).encode() not in content
