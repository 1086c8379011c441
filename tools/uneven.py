"""Makes a few channels of a network far larger or smaller than the rest, and undoes that in the weights that read them.

Each change keeps the function, or one as tame where an activation lies between, so f32 shows what rounding should give.
"""

import random
from collections.abc import Callable, Iterator
from typing import Any

import torch


def some(count: int) -> list[int]:
    """A few of so many channels, anywhere among them."""
    return random.Random(count).sample(range(count), min(3, count // 4))


def having(network: Any, *parts: str) -> Iterator[Any]:
    return (module for module in network.modules() if all(getattr(module, part, None) is not None for part in parts))


@torch.no_grad()
def shift(writer: Any, readers: list[Any], factor: float, count: int | None = None) -> None:
    """Multiplies some of the first `count` outputs of a norm or a layer, and divides the weights that read them."""
    channels = some(count or len(writer.weight))
    writer.weight[channels] *= factor
    if writer.bias is not None:
        writer.bias[channels] *= factor
    for reader in readers:
        reader.weight[:, channels] /= factor


def norms(network: Any, factor: float) -> None:
    for block in having(network, "conv1", "conv2"):
        shift(block.norm1, [block.conv1], factor)
        shift(block.norm2, [block.conv2], factor)
    for block in having(network, "group_norm", "to_q"):
        shift(block.group_norm, [block.to_q, block.to_k, block.to_v], factor)
    for block in having(network, "norm", "proj_in"):
        shift(block.norm, [block.proj_in], factor)
    for block in having(network, "attn1", "attn2"):
        shift(block.norm1, [block.attn1.to_q, block.attn1.to_k, block.attn1.to_v], factor)
        shift(block.norm2, [block.attn2.to_q], factor)
        shift(block.norm3, [block.ff.net[0].proj], factor)
    for block in having(network, "layer_norm2", "mlp"):
        shift(block.layer_norm2, [block.mlp.fc1], factor)
    for whole in having(network, "conv_norm_out"):
        shift(whole.conv_norm_out, [whole.conv_out], factor)


def values(network: Any, factor: float) -> None:
    for attention in having(network, "to_v"):
        shift(attention.to_v, [attention.to_out[0]], factor)
    for attention in having(network, "v_proj"):
        shift(attention.v_proj, [attention.out_proj], factor)


def queries(network: Any, factor: float) -> None:
    for attention in having(network, "to_q"):
        shift(attention.to_q, [], factor)
        shift(attention.to_k, [], 1 / factor)


def hidden(network: Any, factor: float) -> None:
    """Between the two layers of a feed-forward block, and of the time embedding."""
    for block in having(network, "ff"):
        shift(block.ff.net[0].proj, [block.ff.net[2]], factor, block.ff.net[2].in_features)
    for block in having(network, "linear_1", "linear_2"):
        shift(block.linear_1, [block.linear_2], factor)


@torch.no_grad()
def offsets(network: Any, size: float) -> None:
    """Adds a constant to some outputs of a norm, and takes it out of the bias of the layer that reads them."""
    pairs = [(block.norm, block.proj_in) for block in having(network, "norm", "proj_in")]
    pairs += [(block.norm3, block.ff.net[0].proj) for block in having(network, "norm3", "ff")]
    pairs += [(block.layer_norm2, block.mlp.fc1) for block in having(network, "layer_norm2", "mlp")]
    for norm, reader in pairs:
        channels = some(len(norm.bias))
        norm.bias[channels] += size
        reader.bias -= size * reader.weight[:, channels].flatten(1).sum(1)


PLACES: dict[str, Callable[[Any, float], None]] = {
    "norms": norms,
    "values": values,
    "queries": queries,
    "hidden": hidden,
    "offsets": offsets,
}
