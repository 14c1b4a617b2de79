import pytest

from sbmtl_jax import FewShotClassifier
from sbmtl_jax.labelling.session import Session
from tests import tiny


@pytest.fixture
def photos(tmp_path):
    """Only the tests read the subfolders' names."""
    return tiny.write_classes(tmp_path / "photos", classes=3, count=20)


@pytest.fixture
def start(photos, anyway_file):
    """Opens the folder and reads it, with no thread."""

    def opened():
        out = photos.with_name("photos.labels.csv")
        session = Session(photos, out, FewShotClassifier(anyway_file))
        session.read()
        return session

    return opened
