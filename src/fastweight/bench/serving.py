"""Serving cases: their seeded inputs, the least work they take, and their exact results."""

from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from fastweight import (
    commit_gated_delta_rule,
    fused_recurrent_gated_delta_rule_update,
    reference,
    verify_gated_delta_rule,
)
from fastweight.bench.accuracy import Results
from fastweight.bench.cases import DTYPES, Arguments, Case, Noise

TASKS = "decode", "verify, snapshots", "verify", "verify and commit"
DECODE, SNAPSHOTS, VERIFY, COMMIT = TASKS
_TOKENWISE = "q", "k", "v", "g", "beta"


@dataclass(frozen=True)
class ServingCase:
    """A step of a server. `layer` has the shapes, and drafts are binary trees."""

    task: str
    layer: Case
    slots: int = 512

    @property
    def sequences(self) -> int:
        return len(self.layer.lengths)

    def __str__(self) -> str:
        return f"{self.task} {self.layer}".replace(" dense", "")

    def arguments(self, device: torch.device | str, seed: int = 0) -> Arguments:
        """Those of the update. The last token of each tree is the one that is accepted."""
        arguments, number = self.layer.arguments(device, seed), self.sequences
        shape, tokens = arguments.pop("initial_state").shape[1:], max(self.layer.lengths)
        del arguments["output_final_state"]
        arguments["initial_state_source"] = Noise(seed + 1, device)(self.slots, *shape)
        arguments["initial_state_indices"] = self.walk(device)[0]
        if self.task != DECODE:
            parents = (torch.arange(tokens, dtype=torch.int32, device=device) - 1) // 2
            arguments["retrieve_parent_token"] = parents.repeat(number, 1)
            arguments["disable_state_update"] = True
        if self.task == SNAPSHOTS:
            rows = torch.arange(number, dtype=torch.int32, device=device)
            arguments["intermediate_state_indices"] = rows
            buffer = torch.zeros(number, tokens, *shape, device=device)
            arguments["intermediate_states_buffer"] = buffer
        if self.task == COMMIT:
            arguments["accepted_token"] = torch.tensor(self.layer.lengths, device=device) - 1
        return arguments

    def walk(self, device: torch.device | str) -> list[Tensor]:
        """Slots for calls that visit the whole pool, so that no call finds its own in a cache."""
        order = torch.randperm(self.slots, generator=torch.Generator().manual_seed(0)).int()
        calls = self.slots // self.sequences
        return [x.to(device, copy=True) for x in order.split(self.sequences)[:calls]]

    def compulsory_bytes(self, backward: bool = False) -> int:
        """The fp32 states that a task reads or writes, with q, k, v and o."""
        c, tokens = self.layer, sum(self.layer.lengths)
        moved = {DECODE: 2, SNAPSHOTS: 1, VERIFY: 1, COMMIT: 3}[self.task] * self.sequences
        moved += tokens if self.task == SNAPSHOTS else 0
        row = 2 * (c.key_heads * c.key_dim + c.value_heads * c.value_dim) * DTYPES[c.dtype].itemsize
        return moved * c.value_heads * c.key_dim * c.value_dim * 4 + tokens * row

    def compulsory_flops(self, backward: bool = False) -> int:
        return self.layer.compulsory_flops(False)


def serving_case(task: str, sequences: int, tokens: int = 1, v_first: bool = True) -> ServingCase:
    layer = Case((tokens,) * sequences, fused=True, packed=False, state_v_first=v_first)
    return ServingCase(task, layer)


SERVING_CASES = (
    *(serving_case(DECODE, n, 1, v_first) for v_first in (True, False) for n in (1, 32, 256)),
    *(serving_case(task, 32, n) for task in (SNAPSHOTS, VERIFY) for n in (4, 16)),
    serving_case(COMMIT, 32, 16),
)
CPU_SERVING_CASES = tuple(
    replace(serving_case(task, 2, 1 if task == DECODE else 4), slots=4) for task in TASKS
)


def serve(task: str, arguments: Arguments) -> Tensor:
    """Do a task with fastweight, and return o."""
    if task in (DECODE, SNAPSHOTS):
        return fused_recurrent_gated_delta_rule_update(**arguments)
    shared = {
        n: x for n, x in arguments.items() if n not in ("disable_state_update", "accepted_token")
    }
    o = verify_gated_delta_rule(**shared)
    if task == COMMIT:
        del shared["q"]
        commit_gated_delta_rule(**shared, accepted_token=arguments["accepted_token"])
    return o


def exact_tree(arguments: Arguments) -> tuple[Tensor, list[list[Tensor]]]:
    """An update by the fp64 token loop: o, and each sequence's state after each token."""
    names = {"scale", "A_log", "dt_bias", "allow_neg_eigval", "state_v_first"}
    options = {n: x for n, x in arguments.items() if n in names or n.startswith("use_")}
    tokens = [arguments[name].double().flatten(0, 1) for name in _TOKENWISE]
    pool, offsets = arguments.get("initial_state_source"), arguments.get("cu_seqlens")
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
            q, k, v, g, beta = (x[None, None, first + t] for x in tokens)
            output, state = reference.gated_delta_rule(
                *(q, k, v, g, beta),
                initial_state=root if parent < 0 else after[parent][None],
                output_final_state=True,
                **options,
            )
            assert state is not None
            o[first + t] = output[0, 0]
            after.append(state[0])
        states.append(after)
    return o.view(arguments["v"].shape), states


def exact_results(task: str, arguments: Arguments) -> Results:
    """What `results_of` should give after the task. No sequence is empty."""
    o, states = exact_tree(arguments)
    results = {"o": o}
    if task in (DECODE, COMMIT):
        results["final_state"] = torch.stack([after[-1] for after in states])
    if task == SNAPSHOTS:
        results["final_state"] = torch.stack([torch.stack(after) for after in states])
    return results


def results_of(task: str, arguments: Arguments, o: Tensor) -> Results:
    """o, and the states that a task has written."""
    results = {"o": o}
    if task in (DECODE, COMMIT):
        results["final_state"] = arguments["initial_state_source"][
            arguments["initial_state_indices"]
        ]
    if task == SNAPSHOTS:
        results["final_state"] = arguments["intermediate_states_buffer"].clone()
    return results
