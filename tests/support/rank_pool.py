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


def serve(pipe, device, rank, count, store):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(rank)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=count)
    while True:
        module, name, arguments = pipe.recv()
        try:
            scenarios = importlib.import_module(module)
            scenarios.DEVICE = device
            getattr(scenarios, name)(*arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(f"on rank {rank} of {count}:\n{traceback.format_exc()}")


class RankPool:
    """Keeps one set of ranks, until it is asked for another or a scenario fails."""

    def __init__(self):
        self.shape, self.processes, self.pipes, self.folder = None, [], [], None

    def run(self, device, count, scenario, *arguments):
        """Calls a module's function on every rank, with that module's DEVICE set."""
        if self.shape != (device, count):
            self.start(device, count)
        for pipe in self.pipes:
            pipe.send((scenario.__module__, scenario.__name__, arguments))
        self.shape, waiting = None, list(self.pipes)
        while waiting:
            ready = multiprocessing.connection.wait(waiting, TIMEOUT)
            assert ready, "the ranks hang"
            for pipe in ready:
                if failure := pipe.recv():
                    pytest.fail(failure, pytrace=False)
                waiting.remove(pipe)
        self.shape = (device, count)

    def start(self, device, count):
        self.stop()
        context, self.folder = multiprocessing.get_context("spawn"), tempfile.TemporaryDirectory()
        for rank in range(count):
            ours, theirs = context.Pipe()
            arguments = (theirs, device, rank, count, f"{self.folder.name}/store")
            self.processes.append(context.Process(target=serve, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def stop(self):
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        if self.folder:
            self.folder.cleanup()
        self.__init__()
