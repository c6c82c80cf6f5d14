"""Context parallelism and sharded heads, over 2 and 4 processes."""

import functools
import os
import random
import re
from contextlib import nullcontext
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import diagonal, helpers
from support.helpers import DEVICE, ON_GPU, TOKENWISE, assert_within_bounds, with_spare_tokens
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import fastweight
from fastweight import distributed
from fastweight.distributed import chain, shard
from fastweight.testing.accuracy import evaluate, evaluate_exactly, random_cotangents

pytestmark = pytest.mark.xdist_group("ranks")
DELTA_RULES = "gated_delta_rule", "kda"
MODELS = *DELTA_RULES, "gla", "rwkv6", "gsa"
each_model = pytest.mark.parametrize("model", MODELS)
EXACT = "fp32" if ON_GPU else "fp64"  # the most exact that the device's kernels take


def make(model, lengths, dtype=EXACT, drop=(), spare=0, **fields):
    """Gates are weak, so that all history counts, and differ by head."""
    small = None if ON_GPU else (12, 8)
    if model in DELTA_RULES:
        fields = {"heads": (2, 4), "dims": small, "channel_gate": model == "kda"} | fields
        arguments = helpers.make(lengths, dtype=dtype, **fields)
    else:
        fields = {"heads": 2, "dims": small or (64, 64), "slots": 5 if small else 64} | fields
        arguments = diagonal.make(model, lengths, dtype=dtype, **fields)
    if "A_log" not in arguments:
        gate = diagonal.gate_of(arguments).transpose(2, -1)
        gate *= torch.linspace(0.01, 0.1, gate.shape[-1], device=DEVICE)
    if model in DELTA_RULES:  # and so are the writes, which also erase
        arguments["beta"].sub_(2) if "A_log" in arguments else arguments["beta"].div_(4)
    arguments = with_spare_tokens(arguments, spare)
    return {name: x for name, x in arguments.items() if name not in drop}


def own_part(tensors, counts, rank):
    def part(name, x):
        return x.split(counts, 1)[rank].contiguous() if name in TOKENWISE else x

    return {name: part(name, x) for name, x in tensors.items()}


def on_cpu(results):
    return {name: x.cpu() for name, x in results.items()}


def run_rank(model, counts, *case, blind=False, wrap=None, options=None, group=None, **fields):
    """`blind` hides the offsets from the host. Ranks weigh the final states differently."""
    arguments, rank = make(model, *case, **fields) | (options or {}), dist.get_rank(group)
    weight = 2 * (rank + 1) / (len(counts) * (len(counts) + 1))
    cotangents = {n: x if n == "o" else x.double() * weight for n, x in cotangents_of(arguments)}
    cotangents["o"][:, sum(counts) - fields.get("spare", 0) :] = torch.nan
    extra = {"group": group, "lengths": None if len(set(counts)) == 1 else counts}
    if ON_GPU and "cu_seqlens" in arguments and not blind:
        extra["cu_seqlens_cpu"] = arguments["cu_seqlens"].cpu()
    operator = functools.partial(getattr(distributed, f"chunk_{model}"), **extra)
    own = own_part(arguments, counts, rank), own_part(cotangents, counts, rank)
    with mock.patch.object(shard, "may_read", return_value=False) if blind else nullcontext():
        return on_cpu(evaluate(wrap(operator) if wrap else operator, *own))


def cotangents_of(arguments):
    return random_cotangents(arguments).items()


def assert_whole(parts, model, *case, options=None, **fields):
    """Hold what the ranks returned to the token loop over the whole batch."""
    results = {}
    for name, first in parts[0].items():
        pieces = [part[name] for part in parts]
        if name.startswith("final"):
            assert all(torch.equal(x, first) and x.is_contiguous() for x in pieces)
            results[name] = first
        else:
            results[name] = torch.cat(pieces, 1) if name in TOKENWISE else sum(pieces)
    arguments = make(model, *case, **fields) | (options or {})
    arguments.pop("checkpoint_level", None)
    loop = getattr(fastweight.reference, DELTA_RULES[0] if model == "kda" else model)
    exact = evaluate_exactly(arguments, random_cotangents(arguments), loop)
    assert_within_bounds(results, exact, arguments["v"].dtype)


def assert_exact(ranks, model, lengths, counts=None, blind=False, wrap=None, **fields):
    tokens = sum(lengths) + fields.get("spare", 0) if fields.get("packed", True) else lengths[0]
    counts = counts or [tokens // ranks.size] * ranks.size
    parts = ranks.run(run_rank, model, counts, lengths, blind=blind, wrap=wrap, **fields)
    assert_whole(parts, model, lengths, **fields)


@each_model
@pytest.mark.parametrize("dtype", [EXACT, "bf16"])
def test_a_dense_batch(ranks, model, dtype):
    assert_exact(ranks, model, (280, 280), dtype=dtype, packed=False)


@each_model
@pytest.mark.parametrize("blind", [False, True])
@pytest.mark.parametrize(
    "lengths",
    [(5, 0, 140, 15), (0, 40, 0, 0, 40, 79, 1, 0)],
    ids=["ranks hold only a middle", "sequences end at the cuts"],
)
def test_packed_sequences_cross_ranks(ranks, model, lengths, blind):
    assert_exact(ranks, model, lengths, blind=blind)


@each_model
@pytest.mark.parametrize("blind", [False, True])
def test_long_packed_sequences_in_16_bits(ranks, model, blind):
    assert_exact(ranks, model, (70, 500, 30), dtype="bf16", blind=blind)


@each_model
@pytest.mark.parametrize("blind", [False, True])
@pytest.mark.parametrize("lengths", [(10, 20, 0), (5, 7), (0,)], ids=str)
def test_spare_tokens_on_some_ranks(ranks, model, lengths, blind):
    assert_exact(ranks, model, lengths, blind=blind, spare=48 - sum(lengths))


def run_beyond_fp16():
    """The state that the second rank gets is 100,000."""
    k, v = (torch.full((1, 40, 1, 16), 50.0, dtype=torch.float16, device=DEVICE) for _ in "kv")
    with fastweight.use_backend("torch"):
        return distributed.chunk_gla(k / 1024, k, v, 0 * k, scale=1 / 16)[0].cpu()


@pytest.mark.parametrize("ranks", [2], indirect=True)
def test_a_state_beyond_the_range_of_fp16(ranks):
    exact = torch.arange(1, 81).double().view(1, 80, 1, 1).expand(-1, -1, -1, 16) * 50**3 / 1024
    o = torch.cat(ranks.run(run_beyond_fp16), 1)
    assert_within_bounds({"o": o}, {"o": exact}, torch.float16)


@each_model
def test_random_lengths_and_cuts(ranks, model):
    """Ranks and sequences are often empty, and often end together."""
    pick = random.Random(f"{model} {ranks.size}")
    for trial in range(12):
        total = pick.choice([0, 1, 3, 6, 12])
        lengths, counts = (
            [b - a for a, b in pairwise([0, *sorted(pick.choices(range(total + 1), k=n)), total])]
            for n in (pick.randrange(5), ranks.size - 1)
        )
        assert_exact(ranks, model, lengths, counts, blind=bool(trial % 2))


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        ("gated_delta_rule", {"fused": True, "state_v_first": True}),
        ("gated_delta_rule", {"fused": True, "options": {"allow_neg_eigval": True, "scale": 2}}),
        ("gated_delta_rule", {"dtype": "fp16", "drop": ("initial_state", "output_final_state")}),
        ("gla", {"state_v_first": True, "drop": ("initial_state",), "options": {"scale": 2}}),
        ("rwkv6", {"hard": True, "drop": ("output_final_state",)}),
        ("gsa", {"state_v_first": True, "drop": ("initial_key_state",)}),
        ("gsa", {"options": {"checkpoint_level": 0}, "drop": ("output_final_state",)}),
    ],
    ids=str,
)
def test_options(ranks, model, fields):
    assert_exact(ranks, model, (10, 75, 15), **fields)


@pytest.mark.parametrize("size", [1, 2, 3, 5, 6, 8, 9, 10, 64])
def test_the_chain_of_any_number_of_ranks(size):
    maps = torch.randn(size, 2, 3, 3 + 5, generator=torch.Generator().manual_seed(size)).double()
    maps[..., :3] = torch.linalg.qr(maps[..., :3]).Q  # so that nothing fades
    states = [torch.zeros_like(maps[0, ..., 3:])]
    for one in maps[:-1]:
        states.append(one[..., :3] @ states[-1] + one[..., 3:])
    torch.testing.assert_close(chain._states_before(maps), torch.stack(states))


def checkpointed(operator):
    return lambda **arguments: checkpoint(operator, use_reentrant=False, **arguments)


def compiled(operator):
    return torch.compile(operator, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize(
    ("ranks", "model"), [(2, "gsa"), (4, "gated_delta_rule")], indirect=["ranks"], scope="module"
)
@pytest.mark.parametrize("wrap", [checkpointed, compiled])
@pytest.mark.slow
def test_pytorch_features(ranks, model, wrap):
    assert_exact(ranks, model, (10, 75, 15), wrap=wrap)


def run_in_pairs(model):
    mesh = init_device_mesh(DEVICE.type, (2, 2), mesh_dim_names=("cp", "dp"))["cp"]

    def on_mesh(operator):
        return functools.partial(operator, group=mesh)

    return run_rank(model, [20, 20], (5, 35), wrap=on_mesh, group=mesh.get_group())


@pytest.mark.parametrize("ranks", [4], indirect=True)
def test_one_dimension_of_a_mesh(ranks):
    parts = ranks.run(run_in_pairs, "rwkv6")
    for pair in parts[::2], parts[1::2]:
        assert_whole(pair, "rwkv6", (5, 35))


def elements_sent(model, tokens):
    sent, exchange = [], dist.all_to_all_single

    def spy(received, x, **keywords):
        sent.append(x.numel())
        exchange(received, x, **keywords)

    counts = [tokens] * dist.get_world_size()
    with mock.patch.multiple(dist, all_to_all_single=spy, all_reduce=None):
        run_rank(model, counts, (3, sum(counts) - 3), drop=("output_final_state",))
    return sent


@each_model
def test_what_is_exchanged_does_not_grow_with_the_length(ranks, model):
    short, long = (ranks.run(elements_sent, model, tokens) for tokens in (4, 100))
    assert short == long
    assert len(long[0]) == 4


def refusal(changes):
    arguments = make("gsa", (2, 2 * dist.get_world_size() - 2))
    own = own_part(arguments, [2] * dist.get_world_size(), 0)
    with pytest.raises(ValueError, match="expected") as caught:
        evaluate(distributed.chunk_gsa, own | changes, None)
    return str(caught.value)


@pytest.mark.parametrize("ranks", [2], indirect=True)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"g": None}, "g: expected a gate, as an ABC sequence cannot be continued"),
        ({"group": "cp"}, "group: expected a process group"),
        ({"lengths": [2]}, "lengths: expected a list of 2 token counts"),
        ({"lengths": [2, -2]}, "lengths: expected a list of 2 token counts"),
        ({"lengths": [1, 3]}, "lengths: expected the 2 tokens of rank"),
        ({"cu_seqlens_cpu": torch.tensor([0, 4])}, "cu_seqlens_cpu: expected shape [N+1=3]"),
        ({"cu_seqlens_cpu": [0, 2, 4]}, "cu_seqlens_cpu: expected a tensor"),
    ],
)
def test_bad_input(ranks, changes, message):
    assert all(x.startswith(message) for x in ranks.run(refusal, changes))


def refusal_of_offsets(*values):
    return refusal({"cu_seqlens": helpers.offsets(*values), "cu_seqlens_cpu": torch.tensor(values)})


@pytest.mark.parametrize("ranks", [2], indirect=True)
def test_offsets_are_those_of_the_whole_batch(ranks):
    assert all(
        "up to 4, the tokens of all ranks" in x for x in ranks.run(refusal_of_offsets, 0, 1, 5)
    )
    assert all("never decrease" in x for x in ranks.run(refusal_of_offsets, 0, 5, 4))


DISAGREEMENTS = {
    "cu_seqlens: expected the same on all ranks ([0, 3, 8] on rank 0), got [0, 5, 8] on rank 1": (
        lambda a: {"cu_seqlens": helpers.offsets(0, 5, 8)}
    ),
    "scale: expected the same": lambda a: {"scale": 2.0},
    "use_qk_l2norm_in_kernel: expected the same": lambda a: {"use_qk_l2norm_in_kernel": True},
    "output_final_state: expected the same": lambda a: {"output_final_state": False},
    "initial_state: expected the same": lambda a: {"initial_state": None},
    "q: expected the same": lambda a: {name: a[name][:, :, :1] for name in "qk"},
    "lengths: expected the same": lambda a: {"lengths": [4, 4]},
    "lengths: expected the tokens that each rank holds, [4, 3]": (
        lambda a: {name: x[:, :3] for name, x in a.items() if name in TOKENWISE}
    ),
    "g: expected log gates of at most 0": lambda a: {"g": a["g"] + 0.3},
}


def disagree():
    """After each refusal, the ranks are still in step."""
    rank, model = dist.get_rank(), "gated_delta_rule"
    own = own_part(make(model, (3, 5)), [4, 4], rank)
    with mock.patch.dict(os.environ, FASTWEIGHT_CHECK="1"):
        for message, change in DISAGREEMENTS.items():
            with pytest.raises(ValueError, match=re.escape(message)):
                distributed.chunk_gated_delta_rule(**own | (change(own) if rank else {}))
        return run_rank(model, [5, 3], (3, 5))


@pytest.mark.parametrize("ranks", [2], indirect=True)
def test_ranks_that_disagree_are_refused_on_request(ranks):
    assert_whole(ranks.run(disagree), "gated_delta_rule", (3, 5))


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        distributed.chunk_gla(**make("gla", (3,)))


def head_axis(name, x):
    return 2 if name in TOKENWISE else 1 if name.endswith("state") else 0


def cut(x, mesh, placements):
    """Every rank has all of x, so nothing is sent."""
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(x, mesh).redistribute(mesh, placements)


def as_dtensors(tensors, mesh, whole=()):
    """The mesh's last dimension cuts the heads, and any other the batch."""
    from torch.distributed.tensor import Replicate, Shard

    def placed(name, x):
        if not torch.is_tensor(x) or name == "cu_seqlens":
            return x
        batch = Shard(0) if x.ndim > 2 else Replicate()
        placements = [batch] * (mesh.ndim - 1) + [Shard(head_axis(name, x))]
        placements = [Replicate()] * mesh.ndim if name in whole else placements
        return cut(x, mesh, placements)

    return {name: placed(name, x) for name, x in tensors.items()}


def gathered(x):
    """On the CPU, where gloo has every collective."""
    mesh = x.device_mesh
    on_host = type(mesh).from_group(
        mesh.get_all_groups(), "cpu", mesh.mesh, mesh_dim_names=mesh.mesh_dim_names
    )
    return type(x).from_local(x.to_local().cpu(), on_host, x.placements).full_tensor()


def run_sharded_heads(function, model, shape, whole, wrap=None, **fields):
    from torch.distributed.tensor.debug import CommDebugMode

    mesh = init_device_mesh(DEVICE.type, shape, mesh_dim_names=("dp", "tp")[-len(shape) :])
    arguments, operator = make(model, (20, 20), **fields), getattr(fastweight, function)
    sharded = as_dtensors(arguments, mesh, whole), as_dtensors(random_cotangents(arguments), mesh)
    if wrap:
        return {n: gathered(x) for n, x in evaluate(wrap(operator), *sharded).items()}
    with CommDebugMode() as communication:
        results = evaluate(operator, *sharded)
    assert communication.get_total_counts() == 0
    assert results["o"].placements == sharded[0]["v"].placements
    return {name: gathered(x) for name, x in results.items()}


@each_model
@pytest.mark.parametrize("form", ["chunk", "fused_recurrent"])
def test_sharded_heads_need_no_communication(ranks, model, form):
    """Four ranks shard the batch too. Parameters are sharded in one form and whole in the other."""
    fields = {"packed": ranks.size == 2} | ({"fused": True} if model == MODELS[0] else {})
    shape = (2,) * (ranks.size // 2)
    whole = () if form == "chunk" else ("u", "A_log", "dt_bias", "initial_state")
    parts = ranks.run(run_sharded_heads, f"{form}_{model}", model, shape, whole, **fields)
    assert_whole(parts[-1:], model, (20, 20), **fields)


@pytest.mark.parametrize("ranks", [2], indirect=True)
@pytest.mark.slow
def test_sharded_heads_compile(ranks):
    parts = ranks.run(run_sharded_heads, "chunk_rwkv6", "rwkv6", (2,), ("u",), compiled)
    assert_whole(parts[-1:], "rwkv6", (20, 20))


def run_sharded_heads_and_time(model):
    mesh = init_device_mesh(DEVICE.type, (2, 2), mesh_dim_names=("cp", "tp"))
    arguments, rank = make(model, (5, 35)), mesh.get_local_rank("cp")
    cotangents = {name: x if name == "o" else x / 2 for name, x in cotangents_of(arguments)}
    own = (as_dtensors(own_part(x, [20, 20], rank), mesh["tp"]) for x in (arguments, cotangents))
    operator = functools.partial(getattr(distributed, f"chunk_{model}"), group=mesh["cp"])
    return {name: gathered(x) for name, x in evaluate(operator, *own).items()}


@pytest.mark.parametrize("ranks", [4], indirect=True)
@pytest.mark.parametrize("model", ["gated_delta_rule", "gsa"])
def test_sharded_heads_and_time_together(ranks, model):
    assert_whole(ranks.run(run_sharded_heads_and_time, model)[::2], model, (5, 35))


def refuse_placements():
    from torch.distributed.tensor import Shard

    mesh, plain = init_device_mesh(DEVICE.type, (2,)), make("rwkv6", (4,))
    arguments = as_dtensors(plain, mesh)
    for changes, message in [
        ({"v": cut(plain["v"], mesh, [Shard(1)])}, "v: expected heads or the batch to be sharded"),
        ({"v": plain["v"]}, "v: expected a DTensor"),
        ({"u": plain["u"]}, "u: expected a DTensor on the mesh of v, got a plain tensor"),
        ({"k": cut(plain["k"], mesh, [Shard(3)])}, "k: expected placements"),
        (as_dtensors(make("rwkv6", (4,), heads=3), mesh), "r: expected axis 2 to divide evenly"),
    ]:
        with pytest.raises(ValueError, match=message):
            fastweight.chunk_rwkv6(**arguments | changes)
    return "refused"


@pytest.mark.parametrize("ranks", [2], indirect=True)
def test_other_placements_are_refused(ranks):
    assert ranks.run(refuse_placements) == ["refused"] * 2
