"""The examples."""

import json
import re
import runpy

import pytest
import torch
from support.helpers import DEVICE, ROOT, python

EXAMPLE = ROOT / "examples" / "train_lm.py"
SERVER = ROOT / "examples" / "serve.py"
MIXERS = ["gdn", "kda", "gla", "rwkv6", "gsa"]


def train(tmp_path, *flags, **environment):
    curve = tmp_path / "curve.json"
    done = python(EXAMPLE, "--curve", curve, "--sample", 20, *flags, **environment)
    return done.stdout, [point["held_out"] for point in json.loads(curve.read_text())]


@pytest.mark.parametrize("mixer", MIXERS)
@pytest.mark.slow
def test_it_learns_a_text_in_any_encoding(tmp_path, mixer):
    text = tmp_path / "text.txt"
    text.write_bytes("the quick brown fox, déjà vu\r\n".encode("cp1252") * 100)
    flags = "--model", mixer, "--steps", 40, "--context", 32, "--batch", 8, "--prompt", "the q"
    output, curve = train(tmp_path, "--text", text, *flags)
    assert curve[-1] < 0.5
    assert "the quick brown fox" in output


@pytest.mark.gpu
@pytest.mark.parametrize("mixer", MIXERS)
@pytest.mark.slow
def test_the_kernels_track_the_pytorch_back_end(tmp_path, mixer):
    flags = "--model", mixer, "--steps", 100
    curves = [train(tmp_path, *flags, FASTWEIGHT_BACKEND=name)[1] for name in ("triton", "torch")]
    assert curves[0] == pytest.approx(curves[1], rel=0.02)
    assert curves[0][-1] < 3


@pytest.mark.parametrize("mixer", MIXERS)
def test_carrying_the_memory_equals_one_pass(mixer):
    torch.manual_seed(0)
    model = runpy.run_path(str(EXAMPLE.with_name("model.py")))["LanguageModel"](kind=mixer)
    model.to(DEVICE)
    text = torch.randint(256, (2, 75), device=DEVICE)
    pieces, memories = [], None
    for piece in text.split([70, 1, 1, 3], dim=1):
        logits, memories = model(piece, memories, output_final_state=True)
        pieces.append(logits)
    torch.testing.assert_close(torch.cat(pieces, 1), model(text)[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("mixer", MIXERS)
def test_packed_documents_do_not_see_each_other(mixer, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    example = runpy.run_path(str(EXAMPLE))
    documents = example["documents_of"](b"one\n\ntwo, and more\r\n\r\nthree", 9)
    assert documents == [b"one\n\n", b"two, and m", b"more\r\n\r\n", b"three"]
    torch.manual_seed(0)
    model = example["LanguageModel"](kind=mixer)
    together, *alone = (
        example["packed_loss"](model, some, "cpu").item() * sum(len(x) - 1 for x in some)
        for some in [documents, *([x] for x in documents)]
    )
    assert together == pytest.approx(sum(alone), rel=1e-5)


@pytest.mark.parametrize(
    ("content", "message"), [(None, "No such file"), (b"", "at least 1290 bytes")]
)
def test_bad_text(tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    assert message in python(EXAMPLE, "--text", tmp_path / "text", status=2).stderr


@pytest.mark.slow
def test_speculation_gives_the_text_of_plain_decoding():
    output = python(SERVER, "--steps", 30, "--length", 40, "--slots", 3).stdout
    assert "Speculation gave the same text." in output
    decoding, speculation = map(int, re.findall(r"bytes in (\d+) steps", output))
    assert speculation < decoding


@pytest.mark.parametrize("prefix", [b"", b"a prefix"])
def test_the_server_answers_as_the_model_does(monkeypatch, prefix):
    monkeypatch.syspath_prepend(SERVER.parent)
    server = runpy.run_path(str(SERVER))
    torch.manual_seed(0)
    model = server["LanguageModel"]()
    requests = [server["Request"](b"abcde"[:n], 2 * n) for n in (5, 1, 2, 4)]
    expected = []
    for request in requests:
        text = list(request.prompt)
        for _ in range(request.wanted):
            text.append(int(model(torch.tensor([[*prefix, *text]]))[0][0, -1].argmax()))
        expected.append(bytes(text))
    drafter = server["Drafter"](b"".join(expected))
    steps = len(list(server["serve"](model.to(DEVICE), requests, 2, drafter, prefix)))
    assert [request.prompt + request.answer for request in requests] == expected
    assert steps < 10


@pytest.mark.slow
def test_the_losses_do_not_depend_on_the_number_of_processes():
    def losses(processes):
        torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", processes
        done = python(*torchrun, EXAMPLE.with_name("train_long.py"), "--context", 24, "--steps", 6)
        return [float(x) for x in re.findall(r"([\d.]+) bits", done.stdout)]

    alone = losses(1)
    assert alone[5] < alone[0]
    assert losses(2) == pytest.approx(alone, abs=3e-2 if DEVICE.type == "cuda" else 1e-3)
