"""Runs torchtitan's own entry point on CPUs. torchtitan is written for GPUs and for a nightly build of torch.

This module stands in for what it cannot find here. Its loop, loss, optimizer and checkpoints are its own.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torchtitan.tools import utils


def attend_within_documents(query, key, value, offsets, *_, scale=None, enable_gqa=False, **__):
    """Does what torch's variable-length attention does, which has no kernel for CPUs."""
    documents = torch.bucketize(torch.arange(len(query)), offsets, right=True)
    heads, mask = (one.transpose(0, 1) for one in (query, key, value)), (documents[:, None] == documents).tril()
    with sdpa_kernel(SDPBackend.MATH):
        attended = torch.nn.functional.scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=enable_gqa)
    return attended.transpose(0, 1)


def shard(module, *, mesh, dp_mesh_dims=None, **options):
    """Torch 2.13 takes `dp_mesh_dims` only for weights that are distributed already, and gloo only has a plain sum."""
    fully_shard(module, mesh=mesh["dp_shard"] if dp_mesh_dims else mesh, **options)
    for one in module if isinstance(module, list) else [module]:
        one.set_force_sum_reduction_for_comms(True)


def main():
    device = {
        "current_device": lambda: 0,
        "empty_cache": lambda: None,
        "get_device_name": lambda _: "CPU",
        "get_device_properties": lambda _: SimpleNamespace(total_memory=2**30),
        "memory_stats": lambda _: {},
        "reset_peak_memory_stats": lambda: None,
    }
    # Its other modules copy these two names when they are imported.
    utils.device_type, utils.device_module = "cpu", SimpleNamespace(**vars(torch.cpu) | device)
    from torchtitan import train
    from torchtitan.distributed import fsdp
    from torchtitan.models.common.attention import attention

    attention.varlen_attn = attend_within_documents
    fsdp.fully_shard = shard
    fsdp.mixed_precision_policy = lambda _, **dtypes: MixedPrecisionPolicy(**dtypes)
    torch.distributed.set_timeout = lambda *_: None
    torch.optim.preserve_state_dtype_on_load = nullcontext
    torch.compiler.set_stance("force_eager")
    train.main()


if __name__ == "__main__":
    main()
