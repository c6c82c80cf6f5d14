"""Serve the model of `train_lm.py` from one pool of states, with continuous batching.

    python examples/serve.py [--steps N] [PROMPT ...]

It trains the model briefly, then answers the prompts greedily, twice: a byte at a time, and by
speculation over draft trees. Both give the same text. On a GPU each step is a CUDA graph.
"""

import argparse
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from model import LanguageModel
from torch import Tensor
from train_lm import (
    positive,
    printable,
    python_documentation,
    train,
)

import fastweight
from fastweight.nn import GatedDeltaNet

PROMPTS = ["The ", "A class definition", "If ", "Exceptions are", "When a function", "for "]
# Each draft token's parent. Token 0 is the last certain byte, and a second child is a second guess.
TREE = [-1, 0, 0, 1, 1, 2, 3, 3, 4, 6, 9, 10]
CONTEXT = 4  # bytes that a guess looks at
# The norms and the gates' activations are left to the kernels.
RAW: dict[str, Any] = dict.fromkeys(
    ["use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"], True
)


def path_to(token: int, parents: list[int]) -> list[int]:
    return [] if token < 0 else [*path_to(parents[token], parents), token]


class Drafter:
    """Guesses from what followed the last few bytes, in the training text and in the answers."""

    def __init__(self, text: bytes) -> None:
        self._followers: defaultdict[bytes, Counter[int]] = defaultdict(Counter)
        for end in range(CONTEXT, len(text)):
            self.learn(text[end - CONTEXT : end + 1])

    def learn(self, text: bytes, weight: int = 1) -> None:
        self._followers[text[-CONTEXT - 1 : -1]][text[-1]] += weight

    def draft(self, text: bytes) -> list[int]:
        texts = [text[-CONTEXT:]]
        for token, parent in enumerate(TREE[1:], 1):
            rank = TREE[:token].count(parent)
            guesses = self._followers[texts[parent][-CONTEXT:]].most_common(rank + 1)
            texts.append(texts[parent] + bytes([guesses[rank][0] if rank < len(guesses) else 0]))
        return [drafted[-1] for drafted in texts]


class Engine:
    """The model's steps over a pool. A batch has a row for each slot, and idle rows are padding."""

    def __init__(self, model: LanguageModel, slots: int, parents: list[int]) -> None:
        self.model, self.device = model, model.embed.weight.device
        self.blocks: list[Any] = list(model.blocks)
        layer: GatedDeltaNet = self.blocks[0].layer
        table, width = (len(self.blocks), slots), layer.conv1d.width
        with self.device:
            self.states = torch.zeros(*table, layer.value_heads, layer.key_dim, layer.value_dim)
            self.conv_states = torch.zeros(*table, layer.conv1d.channels, width - 1)
            self.slots = torch.full((slots,), -1)
            self.parents = torch.tensor([parents] * slots)
            # What each token's convolution reads, of its state followed by the tree's inputs.
            paths = [[*range(1 - width, 0), *path_to(n, parents)] for n in range(len(parents))]
            self.windows = torch.tensor([path[-width:] for path in paths]) + width - 1

    def prefill(self, prompts: list[bytes], slots: list[int]) -> list[int]:
        """Start the prompts in their slots, packed into one call. Returns each one's next byte."""
        offsets = torch.tensor([0, *accumulate(map(len, prompts))], device=self.device)
        text = torch.tensor([list(b"".join(prompts))], device=self.device)
        logits, states = self.model(text, cu_seqlens=offsets, output_final_state=True)
        for index, (conv_state, state) in enumerate(states):
            self.conv_states[index, slots], self.states[index, slots] = conv_state, state
        return logits[0, offsets[1:] - 1].argmax(-1).tolist()

    def convolve(self, index: int, x: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's convolved q, k and v, and the inputs that each token's convolution read."""
        layer: GatedDeltaNet = self.blocks[index].layer
        inputs = torch.cat([self.conv_states[index].mT, layer.in_proj_qkv(x)], 1)
        windows = inputs[:, self.windows]
        paths = windows.flatten(0, 1)  # each is a sequence of its own
        qkv, _ = layer.conv1d(paths[:, -1:], initial_state=paths[:, :-1].mT)
        return qkv.view(*x.shape[:2], 3, layer.key_heads, layer.key_dim), windows

    def step(self, drafts: Tensor) -> Tensor:
        """Read `[slots, tokens]` drafts, and keep the longest path on which the model agrees.

        Returns the last token of that path, and then the model's byte after each token.
        """
        x, pending = self.model.embed(drafts), []
        for index, block in enumerate(self.blocks):
            layer, normed = block.layer, block.norm(x)
            qkv, windows = self.convolve(index, normed)
            q, k, v = qkv.unbind(2)
            g, beta = layer.in_proj_a(normed), layer.in_proj_b(normed)
            pool = self.states[index], self.slots
            options = RAW | {"A_log": layer.A_log, "dt_bias": layer.dt_bias}
            if drafts.shape[1] == 1:
                o = fastweight.fused_recurrent_gated_delta_rule_update(
                    q, k, v, g, beta, None, *pool, **options
                )
            else:
                o = fastweight.verify_gated_delta_rule(
                    q, k, v, g, beta, *pool, self.parents, **options
                )
            pending.append((windows, (k, v, g, beta, *pool), options))
            x = x + layer.out_proj(layer.norm(o, layer.in_proj_z(normed).view_as(o)).flatten(2))
            x = x + block.mlp(x)

        following = self.model.head(x).argmax(-1)
        accepted = torch.zeros_like(self.slots)
        for token in range(1, drafts.shape[1]):  # parents come first
            agrees = drafts[:, token] == following.gather(1, accepted[:, None])[:, 0]
            accepted = accepted.where(~agrees | (self.parents[:, token] != accepted), token)
        for index, (windows, tokens, options) in enumerate(pending):
            self.conv_states[index] = windows[self.slots.clamp(min=0), accepted, 1:].mT
            if drafts.shape[1] > 1:
                fastweight.commit_gated_delta_rule(*tokens, accepted, self.parents, **options)
        return torch.cat([accepted[:, None], following], 1)


def graphed(engine: Engine) -> Callable[[Tensor], Tensor]:
    """The engine's step, as a CUDA graph on a GPU. Capture it while all rows are padding."""
    if engine.device.type != "cuda":
        return lambda drafts: engine.step(drafts.to(engine.device))
    inputs, graph = torch.zeros_like(engine.parents), torch.cuda.CUDAGraph()
    engine.step(inputs)  # which compiles the kernels
    with torch.cuda.graph(graph):
        outputs = engine.step(inputs)

    def replay(drafts: Tensor) -> Tensor:
        inputs.copy_(drafts)
        graph.replay()
        return outputs

    return replay


@dataclass
class Request:
    prompt: bytes
    wanted: int
    answer: bytearray = field(default_factory=bytearray)


@torch.no_grad()
def serve(
    model: LanguageModel, requests: list[Request], slots: int, drafter: Drafter | None
) -> Iterator[None]:
    """Answer the requests, each as soon as a slot is free. Yields after every step."""
    parents = TREE if drafter else [-1]
    engine = Engine(model, slots, parents)
    step, waiting = graphed(engine), deque(requests)
    running: dict[int, Request] = {}
    while waiting or running:
        if free := [slot for slot in range(slots) if slot not in running][: len(waiting)]:
            running |= {slot: waiting.popleft() for slot in free}
            firsts = engine.prefill([running[slot].prompt for slot in free], free)
            for slot, byte in zip(free, firsts, strict=True):
                running[slot].answer.append(byte)
        engine.slots.copy_(torch.tensor([slot if slot in running else -1 for slot in range(slots)]))
        drafts = [[0] * len(parents)] * slots
        for slot, request in running.items():
            text = request.prompt + request.answer
            drafts[slot] = drafter.draft(bytes(text)) if drafter else [text[-1]]
        results = step(torch.tensor(drafts)).tolist()
        for slot, request in list(running.items()):
            accepted, *following = results[slot]
            for token in path_to(accepted, parents):
                request.answer.append(following[token])
                if drafter:
                    drafter.learn(bytes(request.prompt + request.answer), weight=1000)
            if len(request.answer) >= request.wanted:
                del request.answer[request.wanted :], running[slot]
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve a small Gated DeltaNet language model.")
    parser.add_argument("prompts", nargs="*", default=PROMPTS, metavar="PROMPT")
    parser.add_argument("--steps", type=positive, default=200, help="of training")
    parser.add_argument("--slots", type=positive, default=4, help="requests served at once")
    parser.add_argument("--length", type=positive, default=120, help="bytes of the longest answer")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    flags = parser.parse_args()
    if not all(flags.prompts):
        parser.error("PROMPT: expected at least one character")

    torch.manual_seed(0)
    text, model = python_documentation(), LanguageModel().to(flags.device)
    train(model, text, argparse.Namespace(batch=16, context=128, **vars(flags)))

    # In fp32, so that rounding does not tip a close choice between two bytes.
    answers = []
    for name, drafter in ("decoding", None), ("speculation", Drafter(text)):
        requests = [
            Request(prompt.encode(errors="replace"), -(-flags.length // (1 + n % 3)))
            for n, prompt in enumerate(flags.prompts)
        ]
        marks = [time.perf_counter() for _ in serve(model, requests, flags.slots, drafter)]
        answers.append([bytes(request.prompt + request.answer) for request in requests])
        made = sum(len(request.answer) for request in requests)
        print(f"{name}: {made} bytes in {len(marks)} steps, {marks[-1] - marks[0]:.2f} s")
    for answer in answers[0]:
        print(f"\n> {printable(answer)}")
    if answers[0] != answers[1]:
        raise SystemExit("\nSpeculation gave another text.")
    print("\nSpeculation gave the same text.")


if __name__ == "__main__":
    main()
