"""Train the small Gated DeltaNet model on windows that are cut in time across processes.

    torchrun --standalone --nproc-per-node 4 examples/train_long.py [--context N] [--steps N]

Each process holds one run of every window. The losses are the same for any number of processes.
"""

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
from model import LanguageModel
from train_lm import bits_per_byte, positive, python_documentation


def join() -> torch.device:
    """NCCL needs a GPU for each process. With gloo they can share one, or have none."""
    gpus, here = torch.cuda.device_count(), int(os.environ["LOCAL_WORLD_SIZE"])
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group("nccl" if gpus >= here else "gloo")
    return torch.device("cuda" if gpus else "cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on windows that no one process holds.")
    parser.add_argument("--context", type=positive, default=4096, help="bytes per window, in all")
    parser.add_argument("--steps", type=positive, default=50)
    flags = parser.parse_args()
    if "LOCAL_WORLD_SIZE" not in os.environ:
        parser.error("start it with: torchrun --standalone --nproc-per-node 2")
    text = torch.frombuffer(bytearray(python_documentation()), dtype=torch.uint8)
    ranks, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
    share, left_over = divmod(flags.context, ranks)
    if left_over or flags.context >= len(text):
        expected = f"a multiple of {ranks} below {len(text)}"
        parser.error(f"--context: expected {expected}, got {flags.context}")

    device = join()
    torch.manual_seed(0)  # so that all processes pick the same windows
    model: Any = torch.nn.parallel.DistributedDataParallel(LanguageModel().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3, betas=(0.9, 0.95))
    for step in range(1, flags.steps + 1):
        start = int(torch.randint(len(text) - flags.context, ())) + rank * share
        own = text[None, start : start + share + 1].to(device).long()
        loss = bits_per_byte(model, own[:, :-1], own[:, 1:], group=dist.group.WORLD)
        optimizer.zero_grad()
        torch.autograd.backward(loss)  # the wrapper averages the ranks' shares of each gradient
        optimizer.step()
        total = loss.detach()
        dist.all_reduce(total)
        if rank == 0:
            print(f"step {step}: {total.item() / ranks:.4f} bits per byte", flush=True)
    dist.barrier()  # gloo can abort if a process ends while a thread still holds its tensors
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
