"""Packed batches in patched models give each sample's own logits and gradients."""

import inspect

import pytest
import torch
from support.helpers import DEVICE, offsets
from support.models import (
    MODELS,
    assert_agree,
    build,
    each_model,
    gradients_of,
    text,
    transformers,
    unpatched_is_pytorch,  # noqa: F401
)

import fastweight
from fastweight.integrations import packing, transformers_packing

LENGTHS = 30, 7, 70


def each_token(rows, value):
    """`value(sample, position)` for rows of samples with these lengths."""
    values = [[value(n, t) for n, size in enumerate(row) for t in range(size)] for row in rows]
    return torch.tensor(values, device=DEVICE)


def positions(*rows):
    return each_token(rows, lambda _, position: position)


def samples(*rows):
    return each_token(rows, lambda sample, _: sample).int()


def block_mask(*rows):
    return (samples(*rows)[:, None, :, None] == samples(*rows)[:, None, None]).tril()


def follows_positions(model):
    """The attention of Qwen4 and GLM goes by offsets alone."""
    return "create_causal_mask" in vars(inspect.getmodule(model))


def can_pack(model):
    """That of GLM did not even do so at first."""
    return follows_positions(model) or "create_compression_mask" in vars(inspect.getmodule(model))


def assert_apart(model, rows, spare=0, run=None, **call):
    real = sum(rows[0])
    tokens = text(len(rows), real + spare)
    if not can_pack(model):
        with (
            fastweight.patch_transformers(),
            pytest.raises(ValueError, match="one sample to a row"),
        ):
            model(tokens, **call)
        return
    pieces = [row[None, :real].split(sizes, 1) for row, sizes in zip(tokens, rows, strict=True)]
    alone = [torch.cat([model(x, use_cache=False).logits for x in row], 1) for row in pieces]
    expected = gradients_of(model, torch.cat(alone))
    with fastweight.patch_transformers():
        logits = (model if run is None else run)(tokens, **call).logits
        assert logits.isfinite().all()
        assert_agree(gradients_of(model, logits[:, :real]), expected)


@each_model
def test_the_flattening_collator_with_the_default_cache(kind):
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collator([{"input_ids": [1] * length} for length in LENGTHS])
    del batch["input_ids"]
    call = {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in batch.items()}
    assert_apart(build(kind), [LENGTHS], **call)


@each_model
def test_offsets_that_end_early(kind, level):
    model = build(kind)
    call = {"cu_seq_lens_q": offsets(0, 30, 37, 107), "position_ids": positions((*LENGTHS, 5))}
    assert_apart(model, [LENGTHS], 5, **call, use_cache=False)


@each_model
def test_positions_alone(kind):
    if not follows_positions(model := build(kind)):
        pytest.skip("its attention does not take them for packing")
    rows = [LENGTHS, (1, 2, 104)]
    assert_apart(model, rows, position_ids=positions(*rows), use_cache=False)


ROWS = [(5, 1, 12, 2), (20,), (3, 17)]
CALLS = {
    "one row of positions": ([LENGTHS], {"position_ids": positions(LENGTHS), "use_cache": False}),
    "positions for all rows": (
        [ROWS[0]] * 2,
        {"position_ids": positions(ROWS[0]), "use_cache": False},
    ),
    "four planes of positions": (
        ROWS,
        {"position_ids": positions(*ROWS).expand(4, -1, -1), "use_cache": False},
    ),
    "seq_idx": (ROWS, {"seq_idx": samples(*ROWS)}),
    "seq_idx with labels used twice": (ROWS, {"seq_idx": samples(*ROWS) % 2, "use_cache": False}),
    "offsets": ([LENGTHS], {"cu_seq_lens_q": offsets(0, 30, 30, 37, 107)}),
    "offsets of rows": ([(20,)] * 3, {"cu_seq_lens_q": offsets(0, 20, 40, 60)}),
    "offsets within rows": (ROWS, {"cu_seq_lens_q": offsets(0, 5, 6, 18, 20, 40, 43, 60)}),
    "offsets and a mask of ones": (
        ROWS[:1],
        {"cu_seq_lens_q": offsets(0, 5, 6, 18, 20), "attention_mask": samples((20,)) + 1},
    ),
    "fewer tokens than the convolution": ([(1, 2)], {"cu_seq_lens_q": offsets(0, 1, 3)}),
    "a mask": (ROWS, {"attention_mask": block_mask(*ROWS)}),
    "an additive mask": (
        ROWS,
        {"attention_mask": block_mask(*ROWS).float().log().clamp(min=-1e30)},
    ),
    "masks by kind, and offsets": (
        ROWS[:1],
        {
            "attention_mask": {"full_attention": block_mask(ROWS[0]), "linear_attention": None},
            "cu_seq_lens_q": offsets(0, 5, 6, 18, 20),
            "seq_idx": samples(ROWS[0]),
        },
    ),
}


@pytest.mark.parametrize("way", CALLS)
def test_every_way_to_say_it(way, level):
    rows, call = CALLS[way]
    assert_apart(build(), rows, **call)


@pytest.mark.parametrize("way", ["seq_idx", "offsets within rows", "a mask"])
def test_kda_is_reset_between_samples(way, level):
    rows, call = CALLS[way]
    assert_apart(build("kimi_linear"), rows, **call)


@pytest.mark.parametrize("way", ["four planes of positions", "seq_idx"])
def test_eager_attention_under_activation_checkpointing(way):
    model, (rows, call) = build(attn_implementation="eager").train(), CALLS[way]
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_apart(model, rows, **call | {"use_cache": None})


@pytest.mark.slow
@pytest.mark.parametrize("way", ["four planes of positions", "offsets"])
def test_a_compiled_model(way, level):
    model, (rows, call) = build(), CALLS[way]
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_apart(model, rows, run=compiled, **call | {"use_cache": False})


def test_a_layer_alone(level):
    layer, x = build().model.layers[0].linear_attn, torch.randn(1, 112, 32, device=DEVICE)
    alone = torch.cat([layer(piece) for piece in x[:, :107].split(LENGTHS, 1)], 1)
    with fastweight.patch_transformers():
        assert_agree(layer(x, cu_seq_lens_q=offsets(0, 30, 37, 107))[:, :107], alone)
        assert_agree(layer(x[:, :107], seq_idx=samples(LENGTHS)), alone)


def test_rows_with_offsets_continue_from_a_cache():
    model, tokens = build(), text(3, 25)
    expected, cache = model(tokens).logits, transformers.DynamicCache(config=model.config)
    with fastweight.patch_transformers():
        pieces = [
            model(x, past_key_values=cache, cu_seq_lens_q=offsets(0, 1, 2, 3) * x.shape[1]).logits
            for x in tokens.split([20, 4, 1], 1)
        ]
    assert_agree(torch.cat(pieces, 1), expected)


def test_what_cannot_be_kept_apart_is_refused():
    model, tokens = build(), text(1, 20)
    cache = transformers.DynamicCache(config=model.config)
    with fastweight.patch_transformers():
        with pytest.raises(ValueError, match="use_cache: expected False, and no cache"):
            model(tokens, past_key_values=cache, cu_seq_lens_q=offsets(0, 5, 20))
        assert cache.get_seq_length() == 0
        with pytest.raises(ValueError, match=r"seq_idx: expected shape \[B=1, T=20\]"):
            model(tokens, seq_idx=samples((19,)))
        if "qwen4_text" in MODELS:
            with pytest.raises(ValueError, match="cu_seq_lens_q: expected"):
                build("qwen4_text")(tokens, seq_idx=samples((5, 15)))


def test_values_are_checked_where_that_is_free(monkeypatch):
    monkeypatch.setenv("FASTWEIGHT_CHECK", "1")
    model, tokens = build(), text(1, 20)
    with fastweight.patch_transformers():
        with pytest.raises(ValueError, match="cu_seq_lens_q: expected offsets from 0 to at most"):
            model(tokens, cu_seq_lens_q=offsets(0, 5, 21))
        with pytest.warns(UserWarning, match="look packed.*use_cache=False"):
            model(tokens, position_ids=positions((5, 15)))


def test_positions_are_read_as_flash_attention_reads_them():
    from transformers.modeling_flash_attention_utils import prepare_fa_kwargs_from_position_ids

    given, model = positions(ROWS[0]) + 2, build()
    model.config._attn_implementation_internal = "flash_attention_2"
    expected = packing.from_offsets(prepare_fa_kwargs_from_position_ids(given)[0][0], 1, 20, DEVICE)
    for mask, seen in (None, expected), (given > 0, expected), (given > 2, 0 * expected):
        call = {"position_ids": given, "attention_mask": mask}
        assert torch.equal(transformers_packing._seen_by_attention(model, call, 1, 20), seen)


@pytest.mark.parametrize("dilation", [1, 3])
def test_the_convolution_with_a_cache_in_front(dilation):
    x, weight, bias = (torch.randn(shape).double().to(DEVICE) for shape in [(1, 3, 24), (3, 4), 3])
    convolve = torch.nn.functional.conv1d
    alone = [
        convolve(piece, weight[:, None], bias, 1, 3 * dilation, dilation, 3)[..., : piece.shape[2]]
        for piece in x.split([4 + 5, 1, 12, 2], 2)
    ]
    y = packing.convolve_apart(x, weight, bias, samples(ROWS[0]), dilation)
    torch.testing.assert_close(y, torch.cat(alone, 2))


@pytest.mark.gpu
@pytest.mark.parametrize("way", CALLS)
def test_no_synchronisation_of_our_own(way, level, recwarn):
    """transformers makes one where it reads positions, and one for a padding mask."""
    model, (rows, call) = build(), CALLS[way]
    tokens = text(len(rows), sum(rows[0]))
    with fastweight.patch_transformers():
        model(tokens, **call)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            model(tokens, **call)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    files = [x.filename for x in recwarn if "called a synchronizing" in str(x.message)]
    assert not [file for file in files if "/transformers/" not in file]
