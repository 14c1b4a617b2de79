"""Finding a pretrained encoder's files: on the Hugging Face hub, in a folder, or one file."""

import os
import re
from pathlib import Path

from sbmtl_jax.errors import InputError

WEIGHTS = "model.safetensors"
_LONGEST_WAIT = 24 * 60 * 60
# For the shipped models, and for files older than format 3, which name no revision.
_REVISIONS = {
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "google/siglip2-base-patch16-224": "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
}


def is_hub_name(source: str) -> bool:
    named = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not source.endswith(".safetensors")
    return bool(named) and not Path(source).exists()


def _local_path(source: str) -> Path | None:
    if not is_hub_name(source):
        return Path(source).expanduser()
    if "SBMTL_ENCODERS" in os.environ:
        folder = Path(os.environ["SBMTL_ENCODERS"]).expanduser() / source
        return folder if (folder / WEIGHTS).is_file() else None
    return None


def find_file(source: str, filename: str, revision: str | None = None) -> Path:
    """Looks in a folder, under $SBMTL_ENCODERS, in the hub's cache and then on the hub."""
    if path := find_if_any(source, filename, revision):
        return path
    raise InputError(
        f"The encoder {source} has no {filename}; give a hub name such as "
        "facebook/dinov2-small, a folder like the hub's, or one .safetensors file."
    )


def find_if_any(source: str, filename: str, revision: str | None) -> Path | None:
    if path := _local_path(source):
        if not path.exists():
            raise InputError(f"There is no encoder {source}; give a hub name, a folder or a file.")
        if filename == WEIGHTS and not (path / WEIGHTS).is_file():
            found = [path] if path.is_file() else list(path.glob("*.safetensors"))
            return found[0] if len(found) == 1 else None
        path = (path.parent if path.is_file() else path) / filename
        return path if path.is_file() else None

    import huggingface_hub
    from huggingface_hub import constants

    revision = revision or _REVISIONS.get(source)
    # The cache comes first, so that a run needs no network and its weights never change under it.
    cached = huggingface_hub.try_to_load_from_cache(source, filename, revision=revision)
    if cached is not None:
        return Path(cached) if isinstance(cached, str) else None
    # A wait that is set to "for ever" overflows its HTTP client's clock.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_WAIT)
    try:
        return Path(huggingface_hub.hf_hub_download(source, filename, revision=revision))
    except huggingface_hub.errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # Its HTTP client's errors have no base in common with its own.
        raise InputError(
            f"The encoder {source} is not on this machine and could not be downloaded "
            f"({type(error).__name__}); check its name and the network, or put its files in "
            f"FOLDER/{source} and set SBMTL_ENCODERS=FOLDER."
        ) from error


def find_revision(source: str, revision: str | None = None) -> str | None:
    """The hub's commit that `source` stands for, if it has one that is known."""
    revision = revision or _REVISIONS.get(source)
    if revision or _local_path(source):
        return revision
    return find_file(source, "config.json").parent.name  # The cache names a snapshot by it.
