"""The networks in PyTorch, written from the paper's equations, over sbmtl's weights."""

import numpy as np
import torch
import torch.nn.functional as F


def to_torch(tree, device="cpu"):
    """Copies nested arrays. Convolution kernels become [out, in, k, k], stored channels-last."""
    if isinstance(tree, dict):
        return {name: to_torch(value, device) for name, value in tree.items()}
    x = torch.tensor(np.asarray(tree), device=device)
    return x.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def leaves(tree) -> list[torch.Tensor]:
    return [x for v in tree.values() for x in leaves(v)] if isinstance(tree, dict) else [tree]


def trainable_copy(tree):
    if isinstance(tree, dict):
        return {name: trainable_copy(value) for name, value in tree.items()}
    return tree.detach().clone().requires_grad_()


def normalize(images: torch.Tensor) -> torch.Tensor:
    """From [N, H, W, 3], valued 0 to 255, to channels-last [N, 3, H, W]."""
    mean, deviation = (images.new_tensor(x) for x in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    return ((images / 255 - mean) / deviation).permute(0, 3, 1, 2)


def conv_norm(x, layer, stride, measure=True):
    """A layer with a "bias" has its normalisation folded in. One with "moments" keeps them."""
    kernel = layer["kernel"]
    x = F.conv2d(x, kernel, layer.get("bias"), stride, kernel.shape[-1] // 2)
    if "bias" in layer:
        return x
    mean, variance = layer.get("moments", (None, None))
    return F.batch_norm(
        x, mean, variance, layer["norm"]["scale"], layer["norm"]["bias"], measure, 1.0
    )


def block(x, layers, measure=True):
    stride = 2 if "shortcut" in layers else 1
    y = conv_norm(x, layers["conv1"], stride, measure).relu_()
    y = conv_norm(y, layers["conv2"], 1, measure)
    return (y + (conv_norm(x, layers["shortcut"], 2, measure) if stride == 2 else x)).relu_()


def trunk(images, params, blocks: int, measure=True):
    x = F.max_pool2d(conv_norm(images, params["stem"], 2, measure).relu_(), 3, 2, 1)
    for index in range(blocks):
        x = block(x, params[f"block{index}"], measure)
    return x


def linear(x, layer):
    return F.linear(x, layer["kernel"].T, layer.get("bias"))


def top(maps, params):
    return linear(block(maps, params["block"]).mean((2, 3)), params["classifier"])


def set_norm(x, layer):
    """Normalises x [N, graphs, F] over N, in each graph apart."""
    scale, bias = (layer[name].repeat(x.shape[1]) for name in ("scale", "bias"))
    return F.batch_norm(x.flatten(1), None, None, scale, bias, True).view(x.shape)


def graph_conv(nodes, layer):
    """Equations 3 and 4, on nodes [N, graphs, F]. Each pair is scored once."""
    count, edges = len(nodes), layer["edges"]
    first, second = torch.triu_indices(count, count, 1, device=nodes.device)
    x = (nodes.index_select(0, first) - nodes.index_select(0, second)).abs()
    for i in range(4):
        x = F.leaky_relu_(set_norm(linear(x, edges[f"dense{i}"]), edges[f"norm{i}"]))
    scores = linear(x, edges["score"])[..., 0]
    table = nodes.new_full((count, count, nodes.shape[1]), -torch.inf)
    scores = scores.to(table)
    table = table.index_put((first, second), scores).index_put((second, first), scores)
    messages = torch.einsum("ijg,jgf->igf", table.softmax(1), nodes)
    return linear(torch.cat([nodes, messages], -1), layer["dense"])


def score_gnn(scores: dict, labels, head):
    """Equations 2 and 5 and the GNN, one query a graph. Each branch's scores are [S + Q, F]."""
    columns = []
    for name, x in sorted(scores.items()):
        x = set_norm(x[:, None], head[f"{name}_norm"]) if f"{name}_norm" in head else x[:, None]
        columns.append(set_norm(linear(x, head["metric"]), head["metric_norm"])[:, 0])
    gnn, count = head["gnn"], len(labels)
    ways = gnn["output"]["dense"]["kernel"].shape[1]
    known = F.one_hot(labels, ways).to(columns[0])
    slots = F.pad(known, (0, 0, 0, len(columns[0]) - count), value=1 / ways)
    support, queries = torch.cat([*columns, slots], 1).split([count, len(slots) - count])
    pairs_at_once = 2**13 if support.is_cpu else 2**20
    logits = []
    for chunk in queries.split(max(1, 2 * pairs_at_once // count**2)):
        nodes = torch.cat([support[:, None].expand(-1, len(chunk), -1), chunk[None]])
        for i in range(2):
            new = F.leaky_relu(set_norm(graph_conv(nodes, gnn[f"conv{i}"]), gnn[f"norm{i}"]))
            nodes = torch.cat([nodes, new], -1)
        logits.append(graph_conv(nodes, gnn["output"])[-1])
    return torch.cat(logits)


def fold_norms(params: dict, statistics: dict) -> dict:
    """Folds stored statistics into the convolutions before them."""
    if "kernel" not in params:
        return {name: fold_norms(params[name], statistics[name]) for name in params}
    norm, moments = params["norm"], statistics["norm"]
    gain = norm["scale"] * (moments["variance"] + 1e-5).rsqrt()
    kernel = params["kernel"] * gain[:, None, None, None]
    return {"kernel": kernel, "bias": norm["bias"] - moments["mean"] * gain}
