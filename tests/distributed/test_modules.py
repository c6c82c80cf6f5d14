"""`fastweight.nn` over 2 and 4 processes: cut in time, and under DDP and FSDP2."""

import functools

import pytest
import torch
import torch.distributed as dist
from support.helpers import DEVICE, offsets
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

from fastweight import causal_conv1d
from fastweight.nn import GatedDeltaNet, KimiDeltaAttention
from fastweight.testing.inputs import Noise

pytestmark = pytest.mark.xdist_group("ranks")


def build(width=4, kda=False):
    torch.manual_seed(0)
    kind = functools.partial(KimiDeltaAttention, lower_bound=-0.2) if kda else GatedDeltaNet
    layer = kind(12, 1, 2, 8, 4, conv_width=width, conv_bias=True, dtype=torch.float64)
    layer.A_log.data -= 4  # so that all history counts
    return layer.to(DEVICE)


def run(counts, ends, states=True, width=4, wrap=None, across=True, kda=False):
    """Outputs and gradients, of this rank's tokens or of all. Ranks share the states' loss."""
    layer, noise = build(width, kda), Noise(1, DEVICE)
    rows, number = (2, 2) if ends is None else (1, len(ends))
    shapes = [(rows, sum(counts), 12), (number, 24, width - 1), (number, 2, 8, 4)][: 1 + 2 * states]
    (x, *initial), (dy, *d_final) = ([noise(*shape).double() for shape in shapes] for _ in range(2))
    batch = {"cu_seqlens": ends and offsets(0, *ends), "output_final_state": states}
    if across:
        x, dy = (tensor.split(counts, 1)[dist.get_rank()].clone() for tensor in (x, dy))
        d_final = [d / len(counts) for d in d_final]
        batch |= {"group": dist.group.WORLD, "lengths": counts if len(set(counts)) > 1 else None}
    leaves = [tensor.requires_grad_() for tensor in (x, *initial)] + [*layer.parameters()]
    y, final = (wrap(layer) if wrap else layer)(x, initial_state=initial or None, **batch)
    outputs = [y, *final][: len(shapes)]
    dx, *shares = torch.autograd.grad(outputs, leaves, [dy, *d_final], materialize_grads=True)
    return [[t.detach().cpu() for t in part] for part in ([y, dx], outputs[1:], shares)]


def assert_whole(ranks, counts, ends, wrap=None, **options):
    tokenwise, finals, shares = zip(
        *ranks.run(run, counts, ends, wrap=wrap, **options), strict=True
    )
    expected = run(counts, ends, across=False, **options)
    joined = [torch.cat(parts, 1) for parts in zip(*tokenwise, strict=True)]
    for final in finals:
        results = [joined, final, [sum(parts) for parts in zip(*shares, strict=True)]]
        torch.testing.assert_close(results, expected)


@pytest.mark.parametrize("states", [False, True])
@pytest.mark.parametrize("ends", [None, (1, 1, 6, 9, 10, 12), (5, 7)], ids=str)
def test_equal_shares(ranks, ends, states):
    assert_whole(ranks, [12 // ranks.size] * ranks.size, ends, states=states)


@pytest.mark.parametrize("ends", [None, (1, 1, 6, 9, 10, 12)], ids=str)
def test_kda(ranks, ends):
    assert_whole(ranks, [12 // ranks.size] * ranks.size, ends, kda=True)


@pytest.mark.parametrize("width", [1, 4, 6])
@pytest.mark.parametrize("ends", [None, (1, 9)], ids=str)
def test_a_halo_that_spans_short_and_empty_ranks(ranks, ends, width):
    assert_whole(ranks, [2, 7] if ranks.size == 2 else [2, 0, 1, 6], ends, width=width)


def compiled(layer):
    torch.compiler.reset()
    return torch.compile(layer, fullgraph=True, backend="aot_eager")


def checkpointed(layer):
    return lambda x, **batch: checkpoint(layer, x, use_reentrant=False, **batch)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [compiled, checkpointed])
def test_compiled_and_checkpointed(ranks, wrap):
    assert_whole(ranks, [12 // ranks.size] * ranks.size, (1, 7, 12), wrap)


def data_parallel(kind, size):
    """The gradients of the mean loss over a batch with a row for each rank."""
    model = layer = build()
    x = Noise(1, DEVICE)(size, 9, 12).double()
    if kind == "DDP":
        model = torch.nn.parallel.DistributedDataParallel(layer)
    elif kind == "FSDP2":
        from torch.distributed.fsdp import fully_shard

        fully_shard(layer, mesh=init_device_mesh(DEVICE.type, (size,)))
    model(x[dist.get_rank(), None] if kind else x)[0].square().mean().backward()
    return [(p.grad.to_local() if kind == "FSDP2" else p.grad).cpu() for p in layer.parameters()]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["DDP", "FSDP2"])
def test_data_parallelism(ranks, kind):
    """FSDP2's shards are joined here, as `full_tensor` crashes on CUDA tensors with gloo."""
    results = ranks.run(data_parallel, kind, ranks.size)
    if kind == "FSDP2":
        results = [[torch.cat(shards) for shards in zip(*results, strict=True)]]
    for gradients in results:
        torch.testing.assert_close(gradients, data_parallel(None, ranks.size))


def convolve_a_dtensor():
    from torch.distributed.tensor import DTensor

    mesh = init_device_mesh(DEVICE.type, (dist.get_world_size(),))
    weight = DTensor.from_local(torch.ones(4, 2, device=DEVICE), mesh)
    return causal_conv1d(torch.ones(1, 3, 4, device=DEVICE), weight)


def test_a_dtensor_is_refused(ranks):
    with pytest.raises(ValueError, match="weight: expected a plain tensor, got a DTensor"):
        ranks.run(convolve_a_dtensor)
