"""Brings the contents of model and classifier files of formats 1 and 2 up to today's."""

import numpy as np


def upgrade(header: dict, tree: dict) -> None:
    """Changes both in place."""
    if header["version"] >= 3:
        return
    model = header.get("model", header)
    model["revisions"], pipeline = {}, model["pipeline"]
    for branch in pipeline["branches"]:
        # A branch held a copy of the pipeline's statistics.
        usual = {"stored": "support"}.get(pipeline["statistics"], pipeline["statistics"])
        if branch["type"] == "FineTune" and branch["statistics"] == usual:
            branch["statistics"] = None
        # An encoder's name said how to pre-train it.
        for encoder in branch["encoders"]:
            if encoder["name"] in ("supervised", "episodic"):
                encoder["pretraining"] = encoder["name"]
    if header["kind"] == "classifier":
        _upgrade_classifier(header, tree, pipeline)


def _upgrade_classifier(header: dict, tree: dict, pipeline: dict) -> None:
    header |= {"levels": {}, "grey_arrays": False, "names": []}
    header["quality"]["near_copies"] = []
    tree |= {"digests": np.zeros((0, 16), np.uint8), "labels": np.zeros(0, np.int32)}
    for branch in pipeline["branches"]:
        state = tree["state"]["branches"].get(branch["name"], {})
        if branch["type"] == "Probe" and "radii" not in state:
            # Format 1 set its threshold with no distance in the unfamiliarity.
            branch["remoteness"], state["radii"] = 0.0, np.ones_like(state["view_weights"])
