"""Ranks that stay up between tests, so that each distributed scenario can be a test of its own."""

import importlib
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import traceback

import pytest
import torch
import torch.distributed as dist

TIMEOUT = 240
MOST_PROCESSES = 6
SLOW_IMPORTS = [
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.optim",
    "torch.testing._comparison",
    "pytest",
    "accelerate",
    "transformers.trainer",
    "lightning",
]
# In a rank, this is its kind of device by the time that any scenario is imported.
DEVICE = "cpu"


def serve(pipe, device, rank, count, store):
    global DEVICE
    DEVICE = device
    # Each rank acts as a node of its own. NCCL then lets several of them share one GPU.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ.update(NCCL_HOSTID=f"rank{rank}", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    os.environ.update(RANK=str(rank), GROUP_RANK=str(rank), WORLD_SIZE=str(count))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", TORCHELASTIC_RUN_ID="tests")
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(0)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=count)
    while True:
        module, name, arguments = pipe.recv()
        try:
            getattr(importlib.import_module(module), name)(*arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(f"on rank {rank} of {count}:\n{traceback.format_exc()}")


class World:
    def __init__(self, device, count):
        # Forking spares each rank seconds of imports, any of which could start CUDA too early.
        context = multiprocessing.get_context("spawn" if device == "cuda" else "forkserver")
        context.set_forkserver_preload(SLOW_IMPORTS)
        self.folder = tempfile.TemporaryDirectory()
        self.processes, self.pipes = [], []
        for rank in range(count):
            ours, theirs = context.Pipe()
            arguments = (theirs, device, rank, count, f"{self.folder.name}/store")
            self.processes.append(context.Process(target=serve, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def run(self, scenario, arguments):
        for pipe in self.pipes:
            pipe.send((scenario.__module__, scenario.__name__, arguments))
        waiting = list(self.pipes)
        while waiting:
            ready = multiprocessing.connection.wait(waiting, TIMEOUT)
            assert ready, "the ranks hang"
            for pipe in ready:
                if failure := pipe.recv():
                    pytest.fail(failure, pytrace=False)
                waiting.remove(pipe)

    def stop(self):
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        self.folder.cleanup()


class RankPool:
    """Keeps the worlds that were used last, and drops any in which a scenario fails."""

    def __init__(self):
        self.worlds = {}

    def run(self, device, count, scenario, *arguments):
        """Calls a module's function on every rank."""
        world = self.worlds.pop((device, count), None)
        while count + sum(size for _, size in self.worlds) > MOST_PROCESSES:
            self.worlds.pop(next(iter(self.worlds))).stop()
        world = world or World(device, count)
        try:
            world.run(scenario, arguments)
        except BaseException:
            world.stop()
            raise
        self.worlds[device, count] = world

    def stop(self):
        while self.worlds:
            self.worlds.popitem()[1].stop()
