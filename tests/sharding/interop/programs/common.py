"""What the programs share. Like them, it imports TorchRec and never shardwise."""

import argparse
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor import ShardedTensor

CPU = torch.device("cpu")


def start(**defaults):
    """Return the program's arguments, in a process group."""
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", default=default)
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    return parser.parse_args()


def values_for(name, shape):
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return 0.2 * torch.randn(shape, generator=generator)


def set_weights(model):
    """Give every weight values that depend only on its name."""
    for name, tensor in model.state_dict().items():
        whole = values_for(name, tensor.size())
        if isinstance(tensor, ShardedTensor):
            for shard in tensor.local_shards():
                (top, left), (rows, width) = (
                    shard.metadata.shard_offsets,
                    shard.metadata.shard_sizes,
                )
                shard.tensor.copy_(whole[top : top + rows, left : left + width])
        else:
            tensor.copy_(whole)


def report(options, model, **results):
    engine = type(model).__module__.partition(".")[0]
    torch.save({"engine": engine, **results}, options.folder / f"rank{dist.get_rank()}.pt")
