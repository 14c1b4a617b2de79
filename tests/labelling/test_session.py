import csv
import shutil

import numpy as np
import pytest
from PIL import Image

from sbmtl_jax import FewShotClassifier
from sbmtl_jax.data.sources import open_labelled
from sbmtl_jax.errors import InputError
from sbmtl_jax.labelling import finishing
from sbmtl_jax.labelling.ledger import Ledger, Mark


def answer(session, rows, audit=False):
    session.mark({int(row): session.path(row).parent.name for row in rows}, audit, "tab")


def labelled(session):
    data = open_labelled([str(session.ledger.path)], whole=False)
    return {name: data.classes[i] for name, i in zip(data.names, data.labels, strict=True)}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_from_no_labels_to_each_way_of_finishing(start, photos):
    before, session = contents(photos), start()
    with pytest.raises(InputError, match="two classes"):
        finishing.write_table(session, None)
    answer(session, session.standing().suggestions(9, []))
    session.mark({int(session.standing().left[0]): ""}, False, "tab")

    rows = list(csv.DictReader(finishing.write_table(session, None).read_text().splitlines()))
    assert len(rows) == 60 and sum(row["label"] in row["path"] for row in rows) >= 55
    mine = {row["path"]: row["label"] for row in rows if row["labelled"] == "1"}
    assert mine == labelled(session) and len(mine) == 9

    copies, links = (finishing.write_folders(session, None, x) for x in (False, True))
    for row in rows:
        place = f"{row['label'] if row['accepted'] == '1' else '_unsure'}/{row['path'][7:]}"
        assert (copies / place).read_bytes() == before[(links / place).readlink()]
    assert len(contents(copies / "_unsure")) == 1
    assert len(contents(finishing.write_folders(session, 0.9, False) / "_unsure")) == 51

    saved = FewShotClassifier.load(finishing.write_classifier(session))
    assert saved.score(list(before), [path.parent.name for path in before]) > 0.9
    assert contents(photos) == before


def test_an_audit_is_kept_from_the_model_and_holds_the_truth(start, photos):
    session = start()
    answer(session, session.standing().suggestions(6, []))
    drawn = session.standing().to_audit()[:30]
    answer(session, drawn[:-2], audit=True)
    session.mark({int(drawn[-2]): "", int(drawn[-1]): "a new class"}, True, "tab")
    standing = session.learn()
    assert len(standing.labels) == 6 and "a new class" not in standing.guesses.classes
    audit, (low, high) = standing.audit(), standing.audit().errors()
    wrong = sum(standing.guesses.label(x) != session.path(x).parent.name for x in standing.left)
    assert len(audit.right) == 30 and (~audit.right).sum() >= 2 and low <= wrong <= high < 12

    # It says nothing of files that came later, or of what is left once the easy ones are gone.
    for i, image in enumerate(np.random.default_rng(0).integers(256, size=(20, 16, 16, 3))):
        Image.fromarray(image.astype(np.uint8)).save(photos / f"late{i}.png")
    session.list_again()
    session.read()
    later = session.learn().audit()
    assert later is None or len(later.right) < 10
    answer(session, standing.left[:20])
    assert not session.standing().held_out and len(session.standing().labels) == 55


def test_labels_outlast_a_restart_a_missing_file_and_an_edit_by_hand(start, photos, tmp_path):
    session = start()
    answer(session, range(4))
    first, gone = labelled(session), session.path(0)
    shutil.move(gone, tmp_path / "away.png")
    session = start()
    assert len(labelled(session)) == 3
    shutil.move(tmp_path / "away.png", gone)
    session.list_again()
    session.read()
    assert labelled(session) == first

    spare = next(name for name in session.files if name not in first)
    with session.ledger.path.open("a") as file:
        file.write(f"{spare},by hand\n")
    session.mark({int(session.standing().left[-1]): "by key"}, False, "tab")
    assert {"by hand", "by key"} < set(labelled(session).values())


def test_a_tab_undoes_only_its_own_work(start):
    session = start()
    session.mark({0: "cat", 1: "cat"}, False, "one")
    session.mark({1: "dog", 2: " CAT"}, False, "two")
    assert session.rename("dog", "=fox", "two") == "=fox"
    assert sorted(labelled(session).values()) == ["=fox", "cat", "cat"]
    assert "'=fox" in session.ledger.path.read_text()
    assert session.undo("one") == [0] and session.undo("two") == [1]
    assert start().standing().marks == {0: Mark("dog"), 1: Mark("cat")}
    with pytest.raises(InputError, match="nothing to undo"):
        session.undo("one")


@pytest.mark.parametrize("name", [" ", "a|b", '["a"]', "two\nlines", "x" * 101])
def test_a_name_that_a_label_file_would_misread_is_refused(start, name):
    session = start()
    with pytest.raises(InputError, match="class's name"):
        session.mark({0: name}, False, "tab")
    assert not session.ledger.path.exists()


def test_copies_share_a_label_and_bad_files_are_listed(start, photos):
    shutil.copy(photos / "class0/00.png", photos / "again.png")
    shutil.copy(photos / "class0/01.png", photos / "two\nlines.png")
    (photos / "broken.jpg").write_bytes(b"\xff\xd8\xff")
    session = start()
    assert (
        len(session.catalogue) == 60 and sum(bool(x.problem) for x in session.files.values()) == 2
    )
    session.mark({session.files["photos/again.png"].row: "cat"}, False, "tab")
    assert labelled(session) == {"photos/again.png": "cat", "photos/class0/00.png": "cat"}


def test_a_class_keeps_its_key_when_its_first_label_changes(start):
    session = start()
    session.mark({0: "cat", 1: "dog", 2: "cat"}, False, "tab")
    session.mark({0: "dog"}, False, "tab")
    session.rename("cat", "lynx", "tab")
    assert session.classes() == ["lynx", "dog"]


def test_a_failed_write_changes_nothing(start, monkeypatch):
    session = start()
    answer(session, [0])
    before = session.ledger.path.read_bytes()

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        answer(session, [1])
    assert session.ledger.path.read_bytes() == before and list(session.standing().marks) == [0]


def test_another_table_is_never_taken_over(start, photos):
    out = photos.with_name("photos.labels.csv")
    out.write_text("path,label,patient\nphotos/class0/00.png,a,7\n")
    with pytest.raises(InputError, match="lose what else it holds"):
        Ledger(out)
    out.write_text("path,label\nelsewhere/00.png,a\n")
    with pytest.raises(InputError, match="labels of other images"):
        start()
