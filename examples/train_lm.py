"""Train a small byte-level language model, then sample from it.

    python examples/train_lm.py [--model gdn|kda|gla|rwkv6|gsa] [--text FILE] [--steps N]

The default text is the documentation that ships with Python. Each paragraph is a document, and a
batch packs many into one row, where none sees another. Sampling feeds one byte at a time and
carries each layer's state, so every byte costs the same however long the text grows.
"""

import argparse
import json
import math
import re
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from model import LAYERS, LanguageModel
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import trange


def bits_per_byte(model: LanguageModel, text: Tensor, following: Tensor, **options: Any) -> Tensor:
    with torch.autocast("cuda", torch.bfloat16, enabled=text.is_cuda):
        logits, _ = model(text, **options)
    return F.cross_entropy(logits.flatten(0, 1), following.flatten()) / math.log(2)


def packed_loss(model: LanguageModel, documents: list[bytes], device: str) -> Tensor:
    text = torch.tensor([[byte for x in documents for byte in x[:-1]]], device=device)
    following = torch.tensor([byte for x in documents for byte in x[1:]], device=device)
    offsets = torch.tensor([0, *accumulate(len(x) - 1 for x in documents)], device=device)
    return bits_per_byte(model, text, following, cu_seqlens=offsets)


def documents_of(text: bytes, context: int) -> list[bytes]:
    """Paragraphs, with the long ones cut. The last byte of a document is only predicted."""
    paragraphs = re.split(rb"(?<=\n\n)|(?<=\n\r\n)", text)
    return [x[n : n + context + 1] for x in paragraphs for n in range(0, len(x) - 1, context)]


def train(model: LanguageModel, text: bytes, flags: argparse.Namespace) -> list[dict[str, float]]:
    """Train on nine tenths of the documents. Returns the losses at ten points on the way."""
    documents = documents_of(text, flags.context)
    cut = len(documents) * 9 // 10
    held_out = documents[cut :: math.ceil((len(documents) - cut) / 64)]
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    curve = []
    bar = trange(1, flags.steps + 1, desc="training", unit="step")
    for step in bar:
        optimizer.param_groups[0]["lr"] = 6e-3 * min(step / 20, 1.05 - step / flags.steps)
        batch = [documents[n] for n in torch.randint(cut, (flags.batch,)).tolist()]
        loss = packed_loss(model, batch, flags.device)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % math.ceil(flags.steps / 10) == 0 or step == flags.steps:
            with torch.no_grad():
                held_out_loss = packed_loss(model, held_out, flags.device)
            losses = {"train": loss.item(), "held_out": held_out_loss.item()}
            curve.append({"step": step, **losses})
            bar.set_postfix(losses)
    return curve


@torch.no_grad()
def sample(model: LanguageModel, prompt: bytes, length: int, device: str) -> bytes:
    text, fresh, states = list(prompt), list(prompt), None
    for _ in range(length):
        logits, states = model(
            torch.tensor([fresh], device=device), states, output_final_state=True
        )
        fresh = torch.multinomial((logits[0, -1].cpu() / 0.7).softmax(-1), 1).tolist()
        text += fresh
    return bytes(text)


def printable(text: bytes) -> str:
    return "".join(
        c if c.isprintable() or c in "\n\t" else "?" for c in text.decode(errors="replace")
    )


def python_documentation() -> bytes:
    from pydoc_data.topics import topics

    return "\n".join(topics.values()).encode()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small linear-attention language model.")
    parser.add_argument("--model", choices=LAYERS, default="gdn", help="gdn is Gated DeltaNet")
    parser.add_argument("--text", type=Path, help="any file; it is read as bytes")
    parser.add_argument("--steps", type=positive, default=400)
    parser.add_argument("--batch", type=positive, default=16, help="documents in each step")
    parser.add_argument(
        "--context", type=positive, default=128, help="bytes of the longest document"
    )
    parser.add_argument("--prompt", default="The ")
    parser.add_argument("--sample", type=positive, default=400, help="bytes to generate")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--curve", type=Path, help="write the losses to this JSON file")
    flags = parser.parse_args()
    try:
        text = flags.text.read_bytes() if flags.text else python_documentation()
    except OSError as error:
        parser.error(f"--text: {error}")
    if len(text) < (needed := 10 * (flags.context + 1)):
        parser.error(f"--text: expected at least {needed} bytes at this --context, got {len(text)}")
    if not flags.prompt:
        parser.error("--prompt: expected at least one character")
    if flags.curve and (flags.curve.is_dir() or not flags.curve.parent.is_dir()):
        parser.error(f"--curve: expected a file in an existing folder, got {flags.curve}")

    torch.manual_seed(flags.seed)
    model = LanguageModel(kind=flags.model).to(flags.device)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    print(f"{parameters:,} parameters, {len(text):,} bytes of text, on {flags.device}")
    curve = train(model, text, flags)
    if flags.curve:
        flags.curve.write_text(json.dumps(curve), encoding="utf-8")
    print(f"held-out loss: {curve[-1]['held_out']:.3f} bits per byte (guessing costs 8)\n")
    generated = sample(model, flags.prompt.encode(), flags.sample, flags.device)
    print(printable(generated))


if __name__ == "__main__":
    main()
