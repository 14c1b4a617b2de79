"""One rival in one row of benchmark.py, on the weights that sbmtl's side left. Prints JSON.

It is spared some of sbmtl's work: its episodes come decoded, normalised and augmented, and its
encoders pool one layer.
"""

import json
import math
import os
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
import torch.nn.functional as F
from performance import jobs
from performance import pytorch_episodes as episodes
from performance import pytorch_networks as networks
from performance.jobs import BATCH_SIZE, PHOTOS, QUERIES, ROWS, TRAINING_QUERIES, WAYS, Job
from PIL import Image
from torch.utils._pytree import tree_map
from torch.utils.flop_counter import FlopCounterMode

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VMAP_SIZE, PHOTOS_AT_ONCE, PASSES = (
    (16, 128, jobs.ACCELERATOR_PASSES) if DEVICE == "cuda" else (2, 8, 1)
)


def read_weights(scratch: Path, device: str) -> dict:
    tree: dict = {}
    for path, x in safetensors.numpy.load_file(scratch / "weights.safetensors").items():
        *parents, name = path.split("/")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = x
    return networks.to_torch(tree, device)


def random_images(count: int, size: int, device: str) -> torch.Tensor:
    return torch.randn(count, size, size, 3, device=device).permute(0, 3, 1, 2)


def episode_work(row: Job, rival: str, weights: dict, device: str):
    """Returns a function of the number of inner steps."""
    count, queries = WAYS * row.shots, QUERIES if row.kind == "episode" else TRAINING_QUERIES
    images = random_images(count + WAYS * queries, row.size, device)
    labels, query_labels = (
        torch.arange(WAYS, device=device).repeat(n) for n in (row.shots, queries)
    )
    views = [random_images(count, row.size, device) for _ in range(17 * row.augment)]
    batches = torch.randint(count * (1 + len(views)), (row.inner_steps, 8), device=device)
    if rival == "vmap":
        many = images.expand(VMAP_SIZE, *images.shape)
        return lambda steps: episodes.batched_episodes(weights, many, labels, batches[:steps])
    top, trunk = networks.top, networks.trunk
    if rival == "compiled":
        mode = "reduce-overhead" if device == "cuda" else None  # CUDA graphs.
        top, trunk = torch.compile(top, mode=mode), torch.compile(trunk)
    if row.kind == "episode":
        return lambda steps: episodes.tuned_episode(
            weights, images, labels, batches[:steps], views, top, trunk
        )

    weights = networks.trainable_copy(weights)
    optimizer = episodes.adam(weights, 0.001)

    def step(steps: int) -> None:
        if row.kind == "meta":
            loss = episodes.meta_loss(
                weights, images, labels, query_labels, batches[:steps], top, trunk
            )
        elif row.kind == "episodic":
            loss = episodes.episodic_loss(weights, images, labels, query_labels, trunk)
        else:
            loss = episodes.supervised_loss(
                weights, images[:BATCH_SIZE], labels[:BATCH_SIZE], trunk
            )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def vit(images: torch.Tensor, params: dict, positions: torch.Tensor, patch: int) -> torch.Tensor:
    """DINOv2 or, with no class token, SigLIP without its attention pool."""

    def norm(x, layer):
        return F.layer_norm(x, layer["bias"].shape, layer["scale"], layer["bias"], 1e-6)

    def add(x, y, gain):
        return x + y if gain is None else torch.addcmul(x, y, gain)

    count, side, has_token = len(images), 224 // patch, "class_token" in params
    patches = images.permute(0, 2, 3, 1).reshape(count, side, patch, side, -1).transpose(2, 3)
    x = networks.linear(patches.reshape(count, side**2, -1), params["patches"]) + positions
    if has_token:
        x = torch.cat([params["class_token"].expand(count, 1, -1), x], 1)
    for block in (params[f"block{index}"] for index in range(12)):
        y = norm(x, block["norm1"])
        heads = (
            networks.linear(y, block[n]).reshape(count, side**2 + has_token, -1, 64).transpose(1, 2)
            for n in ("query", "key", "value")
        )
        y = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        x = add(x, networks.linear(y, block["output"]), block.get("gain1"))
        y = F.gelu(networks.linear(norm(x, block["norm2"]), block["fc1"]))
        x = add(x, networks.linear(y, block["fc2"]), block.get("gain2"))
    return norm(x[:, 0] if has_token else x.mean(1), params["norm"])


def encoder(row: Job, weights: dict, dtype=torch.float32):
    """Frozen, so its weights are rounded once."""
    variables = weights["encoders"][row.kind]
    if row.kind == "resnet":
        folded = networks.fold_norms(variables["params"], variables["statistics"])
        folded = tree_map(lambda x: x.to(dtype), folded)
        return lambda images: networks.trunk(images.to(dtype), folded, 8).mean((2, 3)).float()
    patch = 14 if row.kind == "vit" else 16
    positions = variables["params"]["positions"].permute(2, 0, 1)[None]
    positions = F.interpolate(positions, 224 // patch, mode="bicubic").flatten(2).transpose(1, 2)
    params, positions = tree_map(lambda x: x.to(dtype), (variables["params"], positions))
    return lambda images: vit(images.to(dtype), params, positions, patch).float()


def through_onnx_runtime(embed, row: Job, int8: bool, scratch: Path):
    """In int8 as its manual advises: dynamic for a transformer, and static for a ResNet."""
    import onnxruntime
    from onnxruntime import quantization

    module, path = torch.nn.Module(), scratch / "rival.onnx"
    module.forward, example = embed, random_images(PHOTOS_AT_ONCE, row.size, DEVICE)
    torch.onnx.export(module, (example,), path, input_names=["x"], dynamo=False)
    if int8 and row.kind == "resnet":
        batches = iter([{"x": example.cpu().numpy()}])
        reader = types.SimpleNamespace(get_next=lambda: next(batches, None))
        quantization.quantize_static(
            path, path, reader, activation_type=quantization.QuantType.QUInt8
        )
    elif int8:
        quantization.quantize_dynamic(path, path)
    session = onnxruntime.InferenceSession(path, providers=onnxruntime.get_available_providers())
    return lambda images: torch.from_numpy(session.run(None, {"x": images.cpu().numpy()})[0])


@torch.inference_mode()
def embed_photos(embed, paths: list[Path], size: int) -> None:
    def decode(path: Path) -> np.ndarray:
        return np.asarray(Image.open(path).resize((size, size), Image.Resampling.BICUBIC))

    batch = PHOTOS_AT_ONCE
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        frames = pool.map(decode, paths)
        for start in range(0, len(paths), batch):
            images = torch.from_numpy(
                np.stack([next(frames) for _ in paths[start : start + batch]])
            )
            embed(networks.normalize(images.to(DEVICE).float())).cpu()


def count_flops(work, *arguments) -> int:
    with FlopCounterMode(display=False) as counter:
        work(*arguments)
    return counter.get_total_flops()


def seconds(work, *arguments) -> float:
    start = time.perf_counter()
    work(*arguments)
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def measure(row: Job, rival: str, scratch: Path) -> dict:
    """Operations are counted on tensors that hold no data, with direct convolution."""
    weights, shapes = read_weights(scratch, DEVICE), read_weights(scratch, "meta")
    mixed = rival in ("autocast", "compiled", "vmap")
    if row.kind in ("resnet", "vit", "siglip"):
        embed = encoder(row, weights, torch.bfloat16 if mixed else torch.float32)
        if rival.startswith("onnx"):
            embed = through_onnx_runtime(embed, row, "int8" in rival, scratch)
        embed = torch.compile(embed, disable=rival != "compiled")
        paths = sorted(scratch.glob("photos/*/*"))[:PHOTOS] * row.repeats * PASSES
        paths = (paths * PHOTOS_AT_ONCE)[: math.ceil(len(paths) / PHOTOS_AT_ONCE) * PHOTOS_AT_ONCE]
        embed_photos(embed, paths[: 3 * PHOTOS_AT_ONCE], row.size)
        flops = count_flops(encoder(row, shapes), random_images(1, row.size, "meta"))
        jobs.wait_for_an_idle_machine()
        return {
            "seconds": seconds(embed_photos, embed, paths, row.size) / len(paths),
            "flops": flops,
        }
    work = episode_work(row, rival, weights, DEVICE)
    none, one = (count_flops(episode_work(row, "float32", shapes, "meta"), n) for n in (0, 1))
    repeats = 1 if row.shots > 5 else row.repeats  # The slow ones run once.
    repeats *= 1 if row.kind in ("episode", "meta") else PASSES
    with torch.autocast(DEVICE, torch.bfloat16, enabled=mixed, cache_enabled=False):
        for _ in range(3 if row.repeats > 1 else 0):  # CUDA graphs are recorded on a later call.
            seconds(work, 3)
        jobs.wait_for_an_idle_machine()
        mean = seconds(lambda: [work(row.inner_steps) for _ in range(repeats)]) / repeats
    mean /= VMAP_SIZE if rival == "vmap" else 1
    return {"seconds": mean, "flops": none + row.inner_steps * (one - none)}


if __name__ == "__main__":
    jobs.start_preparing()
    torch.backends.cudnn.benchmark = True
    torch.set_flush_denormal(True)  # As XLA does. Adam's averages decay into slow denormals.
    print(json.dumps(measure(ROWS[sys.argv[2]], sys.argv[3], Path(sys.argv[1]))))
