"""Runs a function on several gloo ranks, which meet through a file and talk over loopback."""

import datetime
import multiprocessing
import os
import sys
import tempfile

import torch
from torch import distributed

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "NCCL_SOCKET_IFNAME": "lo"}


def on_ranks(world_size, function, *arguments):
    """Call `function(rank, world_size, *arguments)` on every rank. The first to fail ends the others."""
    multiprocessing.set_forkserver_preload(["torch._dynamo", "pytest"])  # imported once, and not by each rank
    with tempfile.TemporaryDirectory() as folder:
        shared = world_size, f"file://{folder}/store", function, arguments
        torch.multiprocessing.start_processes(_main, shared, world_size, start_method="forkserver")


def _main(rank, world_size, store, function, arguments):
    os.environ.update(LOOPBACK, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", store, datetime.timedelta(minutes=5), world_size, rank)
    function(rank, world_size, *arguments)
    distributed.barrier()
    distributed.destroy_process_group()
