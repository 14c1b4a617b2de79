import pytest

from sbmtl_jax.data.labels.folders import read_class_folders
from sbmtl_jax.data.labels.label_files import read_label_file
from sbmtl_jax.data.sets import LabelColumns
from sbmtl_jax.errors import InputError

CLEAN = "image,label\na.png,cat\nb.png,dog\nc.png,cat\n"
EXPECTED = [("images/a.png", "cat"), ("images/c.png", "cat"), ("images/b.png", "dog")]


@pytest.fixture
def read(tmp_path):
    def read(text, files=("images/a.png", "images/b.png", "images/c.png"), **flags):
        for name in files:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        (tmp_path / "labels.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        return read_label_file(tmp_path / "labels.csv", LabelColumns(**flags))

    return read


def pairs(images):
    return [(name, images.classes[i]) for name, i in zip(images.names, images.labels, strict=True)]


SAME = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "blank rows": "\n,\n" + CLEAN.replace("\n", "\n\n , \n"),
    "blank columns": ",image,label,,\n,a.png,cat,,\n,b.png,dog,,\n,c.png,cat,,\n",
    "stray spaces": ' image , label\n "a.png" , "cat" \nb.png\t,dog\u00a0\nc.png,\u200bcat',
    "header in another case": CLEAN.replace("image,label", "File Name,CLASS"),
    "header in another language": CLEAN.replace("image,label", "Foto,Tierart"),
    "title": "Pets, March; draft\nMade by,Ann\n\n" + CLEAN,
    "title over an unknown header": "Pets in March,\n" + CLEAN.replace("image,label", "Foto,Art"),
    "title that names a column": "Name,Ann\n" + CLEAN,
    "title that names an image": "From a.png to c.png\n" + CLEAN,
    "no header": CLEAN.removeprefix("image,label\n"),
    "joined files": CLEAN + "\ufeff" + CLEAN,
    "row numbers": ",image,kind\n0,a.png,cat\n1,b.png,dog\n2,c.png,cat\n",
    "other order": "label,id,path\ncat,1,c.png\ndog,2,b.png\ncat,3,a.png\n",
    "notes": 'image,label,note\na.png,cat,"two,\nlines"\nb.png,dog\nc.png,cat,5" tall\n',
    "unlabelled rows": CLEAN + "d.png,\ne.png, \n",
    "no extensions": CLEAN.replace(".png", ""),
    "names in another case": CLEAN.replace("a.png", "A.PNG"),
    "Windows paths": "image,label\n.\\images\\a.png,cat\nC:\\Ann\\images\\b.png,dog\nc,cat\n",
    "one-hot": "image,dog,cat,fox\na,0.0,1.0,0.0\nb,1.00E+00,0,0\nc,FALSE,TRUE,\n",
    "one-hot with decimal commas": "image;cat;dog\na;1,0;0,0\nb;0,0;1,0\nc;1,0;0,0\n",
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_files_as_people_save_them(read, text):
    images = read(text)
    assert pairs(images) == EXPECTED
    assert images.classes == ("cat", "dog")
    assert all(path.is_file() for path in images.images)


def test_labels_stay_as_typed(read):
    assert read("image,label\na,007\nb,NA\nc,7\n").classes == ("007", "7", "NA")
    assert read("image,kind\na,photo\nb,picture\n").classes == ("photo", "picture")
    assert read("image;label\na;red, dark\nb;été, 猫\n").classes == ("red, dark", "été, 猫")


def test_accents_match_however_they_are_stored(read):
    images = read("image,label\né,e\u0301\nb,é\nc,x\n", files=["e\u0301.png", "b.png", "c.png"])
    assert pairs(images) == [("c.png", "x"), ("b.png", "é"), ("é.png", "é")]


def test_flags_choose_the_columns_and_the_folder(read, tmp_path):
    images = read(
        "Scan,label,Second Opinion,patient\na,x,cat,p2\nb,x,dog,p1\nc,y,cat,p2\n",
        image_column="scan",
        label_column="second_opinion",
        group_column="4",
        image_folder=str(tmp_path / "images"),
    )
    assert pairs(images) == [("a.png", "cat"), ("c.png", "cat"), ("b.png", "dog")]
    assert images.groups.tolist() == [1, 1, 0]


def test_the_headers_of_public_sets(read):
    assert pairs(read("lesion_id,image_id,dx,dx_type\n1,a,cat,h\n2,b,dog,h\n3,c,cat,h")) == EXPECTED
    rows = "a.png,cat,1\nb.png,dog,1\nc.png,cat,2\n"
    assert pairs(read("Image Index,Finding Labels,Patient ID\n" + rows)) == EXPECTED


def test_absolute_paths(read, tmp_path):
    assert pairs(read(CLEAN.replace("a.png", str(tmp_path / "images/a.png")))) == EXPECTED


def test_a_label_file_and_class_folders_give_the_same_set(read, tmp_path):
    files = ["b/1.png", "a/x.png", "a/x/1.png", "a/X-1.png"]
    listed = read("path,label\n" + "".join(f"{name},{name[0]}\n" for name in files), files)
    assert pairs(listed) == pairs(read_class_folders(tmp_path))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no table"),
        ("image\na.png\n", "has no table"),
        ("image,label\n", "no rows"),
        (CLEAN.encode("utf-16"), "CSV UTF-8"),
        ("image,label\na,cat\nb,cat\n", "only one class, 'cat'"),
        ("image,label\na,\nb,\n", "has no labels"),
        ("x.png,cat\nb.png,dog\nc.png,cat\n", "line 1: there is no image 'x.png'"),
        ("a.pgn,cat\nb.png,dog\nc.png,cat\n", "line 1: there is no image 'a.pgn'"),
        ("image,label\na,1\nb,1.0\nc,2\n", "line 3: the label '1.0' differs from '1' on line 2"),
        ("image,label\na,cat\nb,\uff43at.\n", "only in case, spacing or notation"),
        ("image,label\na,red fox\nb,red_fox\n", "only in case, spacing or notation"),
        ("a,cat\nb.png,dog\nc.png,cat\n", "the image 'a' in place of a header"),
        (CLEAN + ",cat\n", "line 5: the image name is blank"),
        (CLEAN + "a,dog\n", "line 5: images/a.png has the label 'dog' here and 'cat' on line 2"),
        (CLEAN + "x,dog\ny,dog\n", r"line 5: there is no image 'x' .*\(2 of 5 are missing"),
        (CLEAN + "other/a.png,cat\n", "no image 'other/a.png'"),
        ("image,label\na,cat\nb,Cat\n", "line 3: the label 'Cat' differs from 'cat' on line 2"),
        ("image,label\na,cat\nb,cat|dog\n", r"line 3: 'cat\|dog' is several labels"),
        ("image,label\na,cat, black\nb,dog\n", "line 2: 'black' is beyond the last column"),
        ('image,label,note\na,cat,\nb,dog,"open\nc,cat,\n', "line 3: this is not valid CSV"),
        ("image,label,class\na,x,y\nb,y,x\n", "--label_column to one of 'label', 'class'"),
        ("image,age,sex\na,1,f\nb,2,m\n", "--label_column to one of 'age', 'sex'"),
        ("scan,label\na,cat\nb,dog\n", "--image_column to one of 'scan', 'label'"),
        ("image,cat,dog\na,1,0\nb,1,1\n", "line 3: the row marks 'cat' and 'dog'"),
        ("image,cat,dog\na,1,0\nb,0,0.7\n", "line 3: '0.7' under 'dog' is neither 0 nor 1"),
        ("image,cat,dog\na,1,0\nb,0,0\n", "line 3: the row marks no class"),
    ],
)
def test_what_is_ambiguous_blank_or_conflicting_is_named(read, text, message):
    with pytest.raises(InputError, match=message) as caught:
        read(text)
    assert "labels.csv" in str(caught.value)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"label_column": "kind"}, "no column 'kind'; set --label_column to one of 'image'"),
        ({"label_column": "label", "group_column": "2"}, "name the same column"),
        ({"image_folder": "no such folder"}, "--image_folder=no such folder is not a folder"),
        ({"group_column": "patient"}, "line 4: images/a.png has the group '3' here and '1'"),
        ({"group_column": "site"}, "line 3: the group is blank"),
    ],
)
def test_wrong_flags_and_groups_are_named(read, flags, message):
    with pytest.raises(InputError, match=message):
        read("image,label,patient,site\na,cat,1,x\nb,dog,2,\na,cat,3,x\n", **flags)


def test_a_name_that_fits_two_files_is_not_guessed(read):
    with pytest.raises(InputError, match=r"'a' could be new/a\.png or old/a\.jpg"):
        read("image,label\na,cat\nb,dog\n", files=["old/a.jpg", "new/a.png", "b.png"])


@pytest.mark.parametrize("row", ["c.png", "images/c.png"])
def test_a_missing_file_is_not_replaced_by_its_namesake(read, row):
    text = f"image,label\n{row},cat\n" + "".join(
        f"{row.replace('c.', name)},{label}\n" for name, label in (("a.", "cat"), ("b.", "dog"))
    )
    files = [row.replace("c.", "a."), row.replace("c.", "b."), f"old/{row}"]
    with pytest.raises(InputError, match=r"line 2: there is no image .* may be another"):
        read(text, files)
