"""PyTorch's side of one row of benchmark.py, on the weights that sbmtl's side left. Prints JSON.

It is spared some of sbmtl's work: its episodes come decoded, normalised and augmented, and its
encoders pool one layer.
"""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
import torch.nn.functional as F
from performance import pytorch_episodes as episodes
from performance import pytorch_networks as networks
from performance.jobs import BATCH_SIZE, PHOTOS, QUERIES, ROWS, TRAINING_QUERIES, WAYS, Job
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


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
    if rival == "plain":
        return lambda steps: episodes.plain_episode(weights, images, labels, batches[:steps])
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


def vit(images: torch.Tensor, params: dict, positions: torch.Tensor) -> torch.Tensor:
    def norm(x, layer):
        return F.layer_norm(x, x.shape[-1:], layer["scale"], layer["bias"], 1e-6)

    patches = (
        images.permute(0, 2, 3, 1).unflatten(1, (16, 14)).unflatten(3, (16, 14)).transpose(2, 3)
    )
    x = networks.linear(patches.flatten(3).flatten(1, 2), params["patches"]) + positions
    x = torch.cat([params["class_token"].expand(len(x), 1, -1), x], 1)
    for block in (params[f"block{index}"] for index in range(12)):
        y = norm(x, block["norm1"])
        heads = (
            networks.linear(y, block[n]).unflatten(2, (6, 64)).transpose(1, 2)
            for n in ("query", "key", "value")
        )
        y = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        x = x.addcmul_(networks.linear(y, block["output"]), block["gain1"])
        y = F.gelu(networks.linear(norm(x, block["norm2"]), block["fc1"]))
        x = x.addcmul_(networks.linear(y, block["fc2"]), block["gain2"])
    return norm(x[:, 0], params["norm"])


def encoder(row: Job, weights: dict):
    variables = weights["encoders"][row.kind]
    if row.kind == "resnet":
        folded = networks.fold_norms(variables["params"], variables["statistics"])
        return lambda images: networks.trunk(images, folded, 8).mean((2, 3))
    positions = variables["params"]["positions"].permute(2, 0, 1)[None]
    positions = F.interpolate(positions, 16, mode="bicubic").flatten(2).transpose(1, 2)
    return lambda images: vit(images, variables["params"], positions)


@torch.inference_mode()
def embed_photos(embed, paths: list[Path], size: int) -> None:
    def decode(path: Path) -> np.ndarray:
        return np.asarray(Image.open(path).resize((size, size), Image.Resampling.BICUBIC))

    batch = 8 if DEVICE == "cpu" else 128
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
    if row.kind in ("resnet", "vit"):
        embed = torch.compile(encoder(row, weights), disable=rival != "compiled")
        paths = sorted(scratch.glob("photos/*/*"))[:PHOTOS] * row.repeats
        embed_photos(embed, paths[:16] if DEVICE == "cpu" else paths, row.size)
        flops = count_flops(encoder(row, shapes), random_images(1, row.size, "meta"))
        return {
            "seconds": seconds(embed_photos, embed, paths, row.size) / len(paths),
            "flops": flops,
        }
    work = episode_work(row, rival, weights, DEVICE)
    repeats = 1 if rival == "plain" or row.shots > 5 else row.repeats  # The slow ones run once.
    if row.repeats > 1:
        seconds(work, 3)
    mean = sum(seconds(work, row.inner_steps) for _ in range(repeats)) / repeats
    none, one = (count_flops(episode_work(row, "tuned", shapes, "meta"), n) for n in (0, 1))
    return {"seconds": mean, "flops": none + row.inner_steps * (one - none)}


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    torch.set_flush_denormal(True)  # As XLA does. Adam's averages decay into slow denormals.
    with torch.autocast("cuda", torch.bfloat16, enabled=DEVICE == "cuda", cache_enabled=False):
        print(json.dumps(measure(ROWS[sys.argv[2]], sys.argv[3], Path(sys.argv[1]))))
