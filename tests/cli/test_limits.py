"""Input past a limit is refused in one sentence, under a cap on memory and on time."""

import subprocess
import sys

import pytest


def capped(arguments, file_bytes=2**30):
    limits = {"DATA": 3 * 2**30, "CPU": 120, "FSIZE": file_bytes}
    script = (
        "import resource, sys\n"
        f"for name, most in {limits}.items():\n"
        "    resource.setrlimit(getattr(resource, 'RLIMIT_' + name), (most, most))\n"
        "from sbmtl_jax.cli.main import main; sys.exit(main())"
    )
    # -B, or the cap on files cuts short the bytecode that later processes import.
    command = [sys.executable, "-B", "-c", script, *arguments]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert process.returncode and "Traceback" not in process.stderr, process.stderr
    return process.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    "arguments",
    [
        ["evaluate", "--episodes=1000000000"],
        ["evaluate", "--image_size=100000"],
        ["prepare", "--image_size=100000"],
        ["train", "--width=100000"],
    ],
    ids=" ".join,
)
def test_a_huge_setting(folder, tmp_path, arguments):
    message = capped([*arguments, f"--data={folder}", f"--out={tmp_path / 'out'}"])
    assert arguments[1].partition("=")[0] in message and not (tmp_path / "out").exists()


def test_folders_1100_deep(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subprocess.run(["mkdir", "-p", "d/" * 1100], check=True)
    try:
        assert "more than 100 deep" in capped(["predict", f"--support={folder}", "--query=d"])
    finally:
        subprocess.run(["rm", "-r", "d"], check=True)  # Too deep for pytest to clear away.


def test_no_room_for_the_classifier(folder, anyway_file, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SBMTL_CACHE", str(tmp_path_factory.mktemp("cache")))
    flags = [f"--support={folder}", f"--model={anyway_file}", f"--out={tmp_path / 'saved'}"]
    assert "saved: File too large" in capped(["fit", *flags], file_bytes=1000)
    assert not list(tmp_path.iterdir())
