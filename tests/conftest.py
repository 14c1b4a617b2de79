import gc
import os
from pathlib import Path

import jax
import pytest

from tests import tiny

# The tests' time is nearly all tracing and compiling. XLA reads its flags when first used.
QUICK = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
if jax.__version_info__ < (0, 11):  # Later releases refuse it.
    QUICK += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", QUICK)
gc.set_threshold(100_000)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Tests never read or fill the user's cache. Workers share one, and so their compilations."""
    folder = tmp_path_factory.getbasetemp()
    shared = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SBMTL_CACHE", str(shared / "cache"))
        yield


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Six class folders of twelve images."""
    return tiny.write_classes(tmp_path_factory.mktemp("classes"))


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("SBMTL_DATA"):
        pytest.skip("SBMTL_DATA names no folder of real images")
    return Path(os.environ["SBMTL_DATA"])


@pytest.fixture(scope="session")
def hub():
    """Skips without the pretrained encoders, unless the real-image tests were asked for."""
    from sbmtl_jax.errors import InputError
    from sbmtl_jax.nets.hub import find_file

    try:
        for name in ("timm/resnet18.a1_in1k", "facebook/dinov2-small"):
            find_file(name, "model.safetensors")
    except InputError:
        if os.environ.get("SBMTL_DATA"):
            raise
        pytest.skip("the pretrained encoders cannot be downloaded")


@pytest.fixture(scope="session")
def paper_file(tmp_path_factory):
    return tiny.saved(tiny.paper_model(), tmp_path_factory.mktemp("paper"))


@pytest.fixture(scope="session")
def anyway_file(tmp_path_factory):
    return tiny.saved(tiny.anyway_model(), tmp_path_factory.mktemp("anyway"))
