"""Labels from other programs, and from an edited table of predictions."""

import json

import openpyxl
import pytest

from sbmtl_jax.data.sources import open_labelled
from sbmtl_jax.errors import InputError

ROWS = [("a.png", "cat"), ("c d.png", "cat"), ("b.png", "dog")]


@pytest.fixture(autouse=True)
def images(tmp_path, monkeypatch):
    for name in ("a.png", "b.png", "c d.png", "e.png"):
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def read(tmp_path):
    def read(name, text=None, *others):
        if text is not None:
            (tmp_path / name).write_text(text)
        data = open_labelled([name, *others])
        return [(x, data.classes[i]) for x, i in zip(data.names, data.labels, strict=True)]

    return read


def test_a_workbook_with_a_title_numbers_and_a_sheet_of_notes(read):
    book = openpyxl.Workbook()
    book.active.append(["Ask Ann about the rest", "soon"])
    sheet = book.create_sheet("labels")
    for row in (["Pets"], [], ["Image", "Label"], ["a.png", 1], ["b.png", 2.0], ["e.png"]):
        sheet.append(row)
    book.save("labels.xlsx")
    assert read("labels.xlsx") == [("a.png", "1"), ("b.png", "2")]


def test_json_lines_and_a_hugging_face_folder(read):
    lines = [{"file_name": name, "label": label} for name, label in [*ROWS, ("e.png", None)]]
    assert read("metadata.jsonl", "\n".join(map(json.dumps, lines)) + "\n\n") == ROWS
    assert read(".") == ROWS
    with pytest.raises(InputError, match="line 2: this is not valid JSON"):
        read("broken.jsonl", '{"file_name": "a.png", "label": "x"}\n{"file_name"')


def uploaded(name):
    return f"/data/upload/3/0a1b2c3d-{name.replace(' ', '_')}"


def test_label_studios_csv(read):
    rows = [f"{i},1,{label},{i},{uploaded(name)},2.5" for i, (name, label) in enumerate(ROWS)]
    header = "annotation_id,annotator,animal,id,image,lead_time"
    assert read("export.csv", "\n".join([header, *rows])) == ROWS


def test_label_studios_json_whose_predictions_and_skips_are_no_labels(read):
    def marked(label, **more):
        result = {"from_name": "animal", "type": "choices", "value": {"choices": [label]}}
        return [{"id": 1, "result": [result], **more}]

    tasks = [{"data": {"image": uploaded(x)}, "annotations": marked(y)} for x, y in ROWS]
    skipped = {"annotations": marked("dog", was_cancelled=True), "predictions": marked("cat")}
    tasks.append({"data": {"image": uploaded("e.png")}, **skipped})
    assert read("export.json", json.dumps(tasks)) == ROWS


PREDICTIONS = """path,label,confidence,p_+ve,p_no,unfamiliar,error
a.png,'+ve,0.9,0.9,0.1,0,
b.png,no,0.8,0.2,0.8,0,
c d.png,no,0.6,0.4,0.6,0,
e.png,'+ve,0.7,0.7,0.3,0,
"""


def test_only_the_corrected_and_confirmed_rows_of_predictions_are_labels(read):
    edited = PREDICTIONS.replace("c d.png,no", "c d.png,+ve").replace("b.png,no,0.8", "b.png,no,")
    edited = edited.replace("a.png,'+ve,0.9", "a.png,'+ve,")
    assert read("p.csv", edited) == [("a.png", "+ve"), ("c d.png", "+ve"), ("b.png", "no")]
    with pytest.raises(InputError, match="only guesses"):
        read("p.csv", PREDICTIONS)


def test_corrections_add_to_the_first_labels(read, tmp_path):
    edited = PREDICTIONS.replace("c d.png,no", "c d.png,+ve")
    with pytest.raises(InputError, match="'no' has only guesses"):
        read("p.csv", edited)
    (tmp_path / "first.csv").write_text("image,label\na.png,+ve\nb.png,no\n")
    expected = [("c d.png", "+ve"), ("a.png", "+ve"), ("b.png", "no")]
    assert read("p.csv", edited, "first.csv") == expected
