"""Serve the model of `train_lm.py` from one pool of states, with continuous batching.

    python examples/serve.py [--steps N] [--prefix TEXT] [PROMPT ...]

It trains the model briefly, then answers the prompts greedily, twice: a byte at a time, and by
speculation over draft trees. Both give the same text. The prefix is read once, and every request
starts from a fork of its state. On a GPU each step is a CUDA graph.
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

PREFIX = "Python reference.\n\n"
PROMPTS = ["The ", "A class definition", "If ", "Exceptions are", "When a function", "for "]
# Each draft token's parent. Token 0 is the last certain byte, and a second child is a second guess.
TREE = [-1, 0, 0, 1, 1, 2, 3, 3, 4, 6, 9, 10]
CONTEXT = 4  # bytes that a guess looks at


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
    """The model's steps over its pools. A batch has a row for each slot, and idle rows pad it."""

    def __init__(self, model: LanguageModel, slots: int, parents: list[int], prefix: bytes) -> None:
        self.model, self.device = model, model.embed.weight.device
        self.blocks: list[Any] = list(model.blocks)
        self.pools = [block.layer.new_pool(slots, max_draft=len(parents)) for block in self.blocks]
        self.slots = torch.full((slots,), -1, device=self.device)
        self.parents = torch.tensor([parents] * slots, device=self.device)
        self.read([prefix], [0])
        self.after_prefix = [pool.read([0]) for pool in self.pools]

    def logits(self, text: Tensor, slots: Tensor, **batch: Any) -> Tensor:
        x = self.model.embed(text)
        for block, pool in zip(self.blocks, self.pools, strict=True):
            x = x + block.layer.serve(block.norm(x), pool, slots, **batch)
            x = x + block.mlp(x)
        return self.model.head(x)

    def read(self, texts: list[bytes], slots: list[int]) -> Tensor:
        """Continue each slot with its text, packed into one call."""
        with self.device:
            offsets = torch.tensor([0, *accumulate(map(len, texts))])
            text = torch.tensor([list(b"".join(texts))], dtype=torch.long)
            return self.logits(text, torch.tensor(slots), cu_seqlens=offsets)

    def start(self, prompts: list[bytes], slots: list[int]) -> list[int]:
        """Fork the prefix into the slots, and read the prompts. Returns each one's next byte."""
        for pool, pair in zip(self.pools, self.after_prefix, strict=True):
            pool.write(slots, [x.expand(len(slots), *x.shape[1:]) for x in pair])
        ends = [end - 1 for end in accumulate(map(len, prompts))]
        return self.read(prompts, slots)[0, ends].argmax(-1).tolist()

    def step(self, drafts: Tensor) -> Tensor:
        """Read `[slots, tokens]` drafts, and keep the longest path on which the model agrees.

        Returns the last token of that path, and then the model's byte after each token.
        """
        tree = {"draft": True, "parents": self.parents} if drafts.shape[1] > 1 else {}
        following = self.logits(drafts, self.slots, **tree).argmax(-1)
        accepted = torch.zeros_like(self.slots)
        for token in range(1, drafts.shape[1]):  # parents come first
            agrees = drafts[:, token] == following.gather(1, accepted[:, None])[:, 0]
            accepted = accepted.where(~agrees | (self.parents[:, token] != accepted), token)
        for pool in self.pools if tree else ():
            pool.commit(self.slots, accepted)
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
    model: LanguageModel,
    requests: list[Request],
    slots: int,
    drafter: Drafter | None,
    prefix: bytes,
) -> Iterator[None]:
    """Answer the requests, each as soon as a slot is free. Yields after every step."""
    parents = TREE if drafter else [-1]
    engine = Engine(model, slots, parents, prefix)
    step, waiting = graphed(engine), deque(requests)
    running: dict[int, Request] = {}
    while waiting or running:
        if free := [slot for slot in range(slots) if slot not in running][: len(waiting)]:
            running |= {slot: waiting.popleft() for slot in free}
            firsts = engine.start([running[slot].prompt for slot in free], free)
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
    parser.add_argument("--prefix", default=PREFIX, help="the text before every prompt")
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
        steps = serve(model, requests, flags.slots, drafter, flags.prefix.encode(errors="replace"))
        marks = [time.perf_counter() for _ in steps]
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
