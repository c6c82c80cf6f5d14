"""Serving cases: their seeded inputs, the least work they take, and their exact results."""

import functools
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

import fastweight
from fastweight import reference
from fastweight.testing.accuracy import Results, Wrapper
from fastweight.testing.delta import DeltaCase
from fastweight.testing.inputs import DTYPES, Arguments, Noise

TASKS = "decode", "verify, snapshots", "verify", "verify and commit"
DECODE, SNAPSHOTS, VERIFY, COMMIT = TASKS
_POOL, _BUFFER = "initial_state_source", "intermediate_states_buffer"
_TOKENWISE = "q", "k", "v", "g", "beta"


@dataclass(frozen=True)
class ServingCase:
    """A step of a server. `batch` has the shapes, and drafts are binary trees."""

    task: str
    batch: DeltaCase
    slots: int = 512
    pool_dtype: str = "fp32"

    @property
    def model(self) -> str:
        return self.batch.model

    @property
    def function(self) -> str:
        forms = {VERIFY: "verify_{}", COMMIT: "commit_{}"}
        return forms.get(self.task, "fused_recurrent_{}_update").format("gated_delta_rule")

    def but(self, task: str = "", **changes: Any) -> "ServingCase":
        """With these changes to `batch`, and a pool that has one slot to spare."""
        batch = self.batch.but(**changes)
        return ServingCase(task or self.task, batch, slots=len(batch.lengths) + 1)

    def run(
        self, arguments: Arguments, wrap: Wrapper = lambda f: f, cotangents: Any = None
    ) -> Results:
        """The results. What it writes is put back, so that it can be repeated."""
        before = {name: arguments[name].clone() for name in (_POOL, _BUFFER) if name in arguments}
        results = results_of(self.task, arguments, serve(self.task, arguments, wrap))
        for name, x in before.items():
            arguments[name].copy_(x)
        return results

    def exact(self, arguments: Arguments) -> Results:
        on_host = {n: x.cpu() if isinstance(x, Tensor) else x for n, x in arguments.items()}
        return exact_results(self.task, on_host)

    def __str__(self) -> str:
        pool = f" {self.pool_dtype} pool" * (self.pool_dtype != "fp32")
        return f"{self.task} {self.batch}{pool}".replace(" dense", "")

    def arguments(self, device: torch.device | str, seed: int = 0) -> Arguments:
        """Those of its function. The last token of each tree is the one that is accepted."""
        arguments, number = self.batch.arguments(device, seed), len(self.batch.lengths)
        shape, tokens = arguments.pop("initial_state").shape[1:], max(self.batch.lengths)
        del arguments["output_final_state"]
        arguments[_POOL] = Noise(seed + 1, device)(self.slots, *shape).to(DTYPES[self.pool_dtype])
        arguments["initial_state_indices"] = self.walk(device)[0]
        if self.task != DECODE:
            parents = (torch.arange(tokens, dtype=torch.int32, device=device) - 1) // 2
            arguments["retrieve_parent_token"] = parents.repeat(number, 1)
        if self.task == SNAPSHOTS:
            rows = torch.arange(number, dtype=torch.int32, device=device)
            arguments["intermediate_state_indices"] = rows
            arguments[_BUFFER] = torch.zeros(number, tokens, *shape, device=device)
            arguments["disable_state_update"] = True
        if self.task == COMMIT:
            arguments["accepted_token"] = torch.tensor(self.batch.lengths, device=device) - 1
        return arguments

    def walk(self, device: torch.device | str) -> list[Tensor]:
        return walk_pool(self.slots, len(self.batch.lengths), device)

    def compulsory_bytes(self, arguments: Arguments, backward: bool) -> int:
        """The states that a task reads or writes, with q, k, v and o."""
        moved = {DECODE: 2, SNAPSHOTS: 1, VERIFY: 1, COMMIT: 3}[self.task] * len(self.batch.lengths)
        moved += sum(self.batch.lengths) if self.task == SNAPSHOTS else 0
        return moved * arguments[_POOL][0].nbytes + sum(arguments[name].nbytes for name in "qkvv")


def walk_pool(slots: int, number: int, device: torch.device | str) -> list[Tensor]:
    """Slots for calls that visit a whole pool, so that no call finds its own in a cache."""
    order = torch.randperm(slots, generator=torch.Generator().manual_seed(0)).int()
    return [x.to(device, copy=True) for x in order.split(number)[: slots // number]]


def serve(task: str, arguments: Arguments, wrap: Wrapper = lambda f: f) -> Tensor:
    """Do a task with fastweight, and return o."""
    if task in (DECODE, SNAPSHOTS):
        return wrap(fastweight.fused_recurrent_gated_delta_rule_update)(**arguments)
    shared = {name: x for name, x in arguments.items() if name != "accepted_token"}
    o = wrap(fastweight.verify_gated_delta_rule)(**shared)
    if task == COMMIT:
        del shared["q"]
        wrap(fastweight.commit_gated_delta_rule)(
            **shared, accepted_token=arguments["accepted_token"]
        )
    return o


def exact_tree(arguments: Arguments) -> tuple[Tensor, list[list[Tensor]]]:
    """An update by the fp64 token loop: o, and each sequence's state after each token."""
    names = {"scale", "A_log", "dt_bias", "lower_bound", "allow_neg_eigval", "state_v_first"}
    options = {n: x for n, x in arguments.items() if n in names or n.startswith("use_")}
    loop: Any = functools.partial(reference.gated_delta_rule, **options)
    tokens = [arguments[name].double().flatten(0, 1) for name in _TOKENWISE]
    pool, offsets = arguments.get(_POOL), arguments.get("cu_seqlens")
    batch, length = arguments["v"].shape[:2]
    bounds = [n * length for n in range(batch + 1)] if offsets is None else offsets.tolist()
    tree = arguments.get("retrieve_parent_token")
    o, states = torch.zeros_like(tokens[2]), []
    for n, (first, end) in enumerate(pairwise(bounds)):
        slot = -1 if pool is None else int(arguments["initial_state_indices"][n])
        after: list[Tensor] = []
        for t in range(end - first):
            parent = t - 1 if tree is None or t == 0 else int(tree[n, t])
            root = None if pool is None or slot < 0 else pool[slot, None].double()
            token = [x[None, None, first + t] for x in tokens]
            start = root if parent < 0 else after[parent][None]
            output, state = loop(*token, initial_state=start, output_final_state=True)
            o[first + t] = output[0, 0]
            after.append(state[0])
        states.append(after)
    return o.view(arguments["v"].shape), states


def exact_results(task: str, arguments: Arguments) -> Results:
    """What `results_of` should give after the task."""
    o, states = exact_tree(arguments)
    results = {name: x.double() for name, x in results_of(task, arguments, o).items()}
    for n, after in enumerate(states):
        if after and task in (DECODE, COMMIT):
            results["final_state"][n] = after[-1]
        elif after and task == SNAPSHOTS:
            results["final_state"][n, : len(after)] = torch.stack(after)
    return results


def results_of(task: str, arguments: Arguments, o: Tensor) -> Results:
    """o, and a copy of the states that a task writes."""
    if task == VERIFY:
        return {"o": o}
    if task == SNAPSHOTS:
        return {"o": o, "final_state": arguments[_BUFFER].clone()}
    return {"o": o, "final_state": arguments[_POOL][arguments["initial_state_indices"]]}
