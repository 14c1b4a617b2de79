import json

import numpy as np
import pytest
from PIL import Image

from sbmtl_jax.data.sets import ImageSet
from sbmtl_jax.evaluation.metrics import interval


@pytest.fixture
def make_results():
    """Builds a results.json. A keyword sets the field of that name, at whichever level it is."""

    def make(accuracies=(70.0, 80.0, 90.0), fingerprint="e1", **changes):
        results = {
            "format": 1,
            "accuracy": float(np.mean(accuracies)),
            "ci95": interval(accuracies),
            "episode_accuracies": list(accuracies),
            "seconds_per_episode": 0.5,
            "reads_query_labels": changes.get("grouping") == "by_label",
            "calibration_error": 0.04,
            **{"psi0": 0.0812, "psi0_ci95": 0.004, "psi1": 0.5, "psi1_ci95": 0.02},
            "config": {
                **{"data": "data/eurosat", "model": "model.safetensors", "method": "sbmtl"},
                **{"ways": 5, "shots": 5, "queries": 15, "episodes": len(accuracies), "seed": 0},
                **{"query_mix": "balanced", "dirichlet_alpha": 2.0, "grouping": "single"},
                **{"inner_epochs": None, "precision": "float32", "image_size": 64},
                **{"augment": False, "augmentation": None, "clean_copies": 1, "transductive": True},
            },
            "label": None,
            "data": {"name": "eurosat", "benchmark": "eurosat", "classes": [*"abc"], "images": 30},
            "model": {
                "encoders": ["ResNet-10", "ResNet-10"],
                "pretrained": False,
                "trained_on_label_groups": False,
            },
            "fingerprints": {"data": "d1", "episodes": fingerprint, "model": "m1"},
            "versions": {"jax": "0.10"},
            "device": "cpu",
        }
        for key, value in changes.items():
            levels = [results[level] for level in ("config", "data", "model")]
            next((level for level in levels if key in level), results)[key] = value
        return results

    return make


@pytest.fixture
def save_results(tmp_path, make_results):
    """Writes `runs/FILE.json`."""

    def save(file, *arguments, **changes):
        path = tmp_path / "runs" / f"{file}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(make_results(*arguments, **changes)))
        return path

    return save


@pytest.fixture
def photo(tmp_path):
    """Noise, which compresses worse than any photo."""
    path = tmp_path / "photo.bmp"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (112, 112, 3), np.uint8)).save(path)
    return path


@pytest.fixture
def data(photo):
    """One image, and one that has gone."""
    images = [photo, photo.with_name("gone.png")]
    return ImageSet(images, np.array([0, 1], np.int32), ("a", "b"), ["photo.bmp", "gone.png"])
