"""Real processes, joined by gloo, that run functions for a test. On a GPU they all share it."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["fastweight", "pytest", "torch.distributed.tensor.debug"])


def _join(store, rank, size):
    torch.set_num_threads(1)
    patience = timedelta(minutes=10 if torch.cuda.is_available() else 2)  # for a rank that compiles
    dist.init_process_group("gloo", store.as_uri(), patience, size, rank)


class Ranks:
    def __init__(self, size, folder):
        self.size = size
        self._processes = [
            ProcessPoolExecutor(1, _CONTEXT, _join, (folder / "store", rank, size))
            for rank in range(size)
        ]

    def run(self, function, *arguments, **keywords):
        """Each rank's result."""
        calls = [process.submit(function, *arguments, **keywords) for process in self._processes]
        return [call.result() for call in calls]

    def close(self):
        self.run(dist.destroy_process_group)
        for process in self._processes:
            process.shutdown()
