"""Train a small byte-level language model, then sample from it.

    python examples/train_lm.py [--model gdn|gla|rwkv6|gsa] [--text FILE] [--steps N]

The default text is the documentation that ships with Python. Sampling feeds one byte at a time and
carries each layer's state, so every byte costs the same however long the text grows.
"""

import argparse
import json
import math
from pathlib import Path

import torch
from model import MIXERS, LanguageModel
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import trange


def bits_per_byte(model: LanguageModel, windows: Tensor) -> Tensor:
    logits, _ = model(windows[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten()) / math.log(2)


def train(model: LanguageModel, data: Tensor, flags: argparse.Namespace) -> list[dict[str, float]]:
    """Train on the first nine tenths of `data`. Returns the losses at ten points on the way."""
    cut, window = len(data) * 9 // 10, flags.context + 1
    windows = data[:cut].unfold(0, window, 1)
    held_out = data[cut:].unfold(0, window, window)
    held_out = held_out[:: math.ceil(len(held_out) / 64)].to(flags.device).long()
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    curve = []
    bar = trange(1, flags.steps + 1, desc="training", unit="step")
    for step in bar:
        optimizer.param_groups[0]["lr"] = 6e-3 * min(step / 20, 1.05 - step / flags.steps)
        batch = windows[torch.randint(len(windows), (flags.batch,))]
        loss = bits_per_byte(model, batch.to(flags.device).long())
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % math.ceil(flags.steps / 10) == 0 or step == flags.steps:
            with torch.no_grad():
                losses = {"train": loss.item(), "held_out": bits_per_byte(model, held_out).item()}
            curve.append({"step": step, **losses})
            bar.set_postfix(losses)
    return curve


@torch.no_grad()
def sample(model: LanguageModel, prompt: bytes, length: int, device: str) -> bytes:
    text, fresh, memories = list(prompt), list(prompt), None
    for _ in range(length):
        logits, memories = model(torch.tensor([fresh], device=device), memories)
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
    parser.add_argument("--model", choices=MIXERS, default="gdn", help="gdn is Gated DeltaNet")
    parser.add_argument("--text", type=Path, help="any file; it is read as bytes")
    parser.add_argument("--steps", type=positive, default=400)
    parser.add_argument("--batch", type=positive, default=16)
    parser.add_argument("--context", type=positive, default=128, help="bytes per training window")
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
    model = LanguageModel(mixer=flags.model).to(flags.device)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    print(f"{parameters:,} parameters, {len(text):,} bytes of text, on {flags.device}")
    curve = train(model, torch.frombuffer(bytearray(text), dtype=torch.uint8), flags)
    if flags.curve:
        flags.curve.write_text(json.dumps(curve), encoding="utf-8")
    print(f"held-out loss: {curve[-1]['held_out']:.3f} bits per byte (guessing costs 8)\n")
    generated = sample(model, flags.prompt.encode(), flags.sample, flags.device)
    print(printable(generated))


if __name__ == "__main__":
    main()
