import os
import stat

import pytest

from sbmtl_jax import outputs
from sbmtl_jax.errors import InputError
from sbmtl_jax.runtime.model_file import save_model
from tests import tiny


@pytest.fixture
def path(tmp_path):
    outputs.write_text(tmp_path / "out.csv", "first")
    return tmp_path / "out.csv"


def test_our_own_file_is_replaced_and_keeps_its_permissions(path):
    path.chmod(0o640)
    outputs.write_text(path, "second")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("second", 0o640)


@pytest.mark.parametrize(
    "write", [lambda p: outputs.write_text(p, "x"), lambda p: save_model(tiny.anyway_model(), p)]
)
def test_a_changed_or_foreign_file_is_kept(path, write):
    for file in (path, path.with_name("other")):
        file.write_text("mine")
        with pytest.raises(InputError, match="may hold your work"):
            write(file)
        assert file.read_text() == "mine"


def test_an_edit_during_the_run_loses_neither_the_edit_nor_the_run(path):
    with pytest.raises(InputError, match=r"out\.new\.csv"), outputs.output(path) as temporary:
        temporary.write_text("second")
        path.write_text("mine")
    assert (path.read_text(), path.with_name("out.new.csv").read_text()) == ("mine", "second")


def test_a_link_stays_a_link(path):
    link = path.with_name("link.csv")
    link.symlink_to(path)
    outputs.write_text(link, "second")
    assert link.is_symlink() and path.read_text() == "second"


def test_a_link_to_what_is_no_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to(tmp_path / "pipe")
    with pytest.raises(InputError, match="a device or a pipe"):
        outputs.write_text(tmp_path / "link", "x")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "pipe").is_fifo()
