"""What each launcher's environment makes of a command. Nothing here opens a connection."""

import signal
import time

import jax
import pytest

from sbmtl_jax import files
from sbmtl_jax.cli.main import main
from sbmtl_jax.runtime import cluster
from tests import tiny

SLURM = {"SLURM_STEP_NUM_TASKS": 8, "SLURM_LOCALID": 1, "SLURM_STEP_TASKS_PER_NODE": "4(x2)"}
MPI = {f"OMPI_COMM_WORLD_{k}": x for k, x in {"SIZE": 4, "LOCAL_RANK": 1, "LOCAL_SIZE": 2}.items()}
ALL_VISIBLE = {}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, None),
        (SLURM | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, {"local_device_ids": [1]}),
        (SLURM | {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}, {"local_device_ids": [2, 3]}),
        (SLURM | {"CUDA_VISIBLE_DEVICES": "0"}, ALL_VISIBLE),
        (SLURM | {"SLURM_GPUS_PER_TASK": 2, "SLURM_STEP_TASKS_PER_NODE": "2(x4)"}, ALL_VISIBLE),
        (SLURM | {"SLURM_STEP_TASKS_PER_NODE": "7,1", "SLURM_NODEID": 1}, ALL_VISIBLE),
        (SLURM | {"SLURM_PTY_PORT": 1}, None),
        (MPI, {"local_device_ids": [1]}),
        ({"TPU_ML_PLATFORM": "JAX"}, {}),
        ({"TPU_ML_PLATFORM": "JAX", "TPU_WORKER_HOSTNAMES": "localhost"}, None),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, {}),
    ],
)
def test_who_joins_and_with_which_gpus(monkeypatch, environment, expected):
    calls, settings = [], {}
    monkeypatch.setattr(cluster.os, "environ", {k: str(x) for k, x in environment.items()})
    monkeypatch.setattr(jax.distributed, "initialize", lambda **given: calls.append(given))
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    cluster.join_processes(distributed=False)
    assert not calls
    cluster.join_processes()
    assert calls == ([] if expected is None else [expected])
    assert (settings.get("jax_cuda_visible_devices") == "all") == (expected == ALL_VISIBLE)


def evaluation(folder, model, *more):
    episode = ["--ways=3", "--shots=2", "--queries=4"]
    return ["evaluate", f"--data={folder}", f"--model={model}", *episode, *more]


def test_a_sweep_is_not_taken_for_one_job(folder, anyway_file):
    commands = [evaluation(folder, anyway_file, f"--seed={seed}") for seed in (0, 1)]
    for process in tiny.start_together(commands):
        assert "--distributed=false" in tiny.finish(process, 2)[1]


def test_sigterm_stops_an_evaluation_of_two_processes(folder, anyway_file, tmp_path):
    command = evaluation(folder, anyway_file, "--episodes=20000", f"--out={tmp_path / 'out'}")
    processes = tiny.start_together([command] * 2, SBMTL_CACHE=str(tmp_path))
    while not files.read_lines(tmp_path / "out/episodes.jsonl"):
        assert processes[0].poll() is None, processes[0].communicate()[1]
        time.sleep(0.05)
    for process in processes:
        process.terminate()
    for process in processes:
        tiny.finish(process, -signal.SIGTERM)
    assert not (tmp_path / "compiled").exists()


@pytest.mark.parametrize("command", ["train", "evaluate", "prepare"])
def test_object_storage_is_refused_before_any_work(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main([command, "--data=digits", "--out=gs://bucket/run"]) == 2
    assert "only a local path" in capsys.readouterr().err and not list(tmp_path.iterdir())
