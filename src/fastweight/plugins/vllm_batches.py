"""One step of a layer of vLLM: the server's convolution, and then fastweight's rule."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops import causal_conv1d, gdn_prefill_conv

from fastweight.plugins import rules
from fastweight.runtime.buffer import ALIGNMENT

_FIRST_SLOT = 1  # slot 0 pads


class Tokens(NamedTuple):
    """Each has a row for every token."""

    qkv: Tensor
    a: Tensor
    b: Tensor
    out: Tensor

    def at(self, rows: slice) -> "Tokens":
        return Tokens._make(x[rows] for x in self)


class Core:
    """What lies between a layer's input projections and its norm, for every class of layer."""

    def __init__(self, layer: Any, cache: Any) -> None:
        self.layer, (self.gate, self.activation) = layer, layer.gate_and_activation()
        self.weight, self.bias = layer.conv1d.weight.flatten(1), layer.conv1d.bias
        self.conv_states = cache[0] if is_conv_state_dim_first() else cache[0].mT
        self.pool = cache[1]

    def run(self, m: Any, x: Tokens) -> None:
        """`m` is the layer's attention metadata. Tokens beyond its batch are left alone."""
        if len(x.qkv) > m.num_actual_tokens:
            x = x.at(slice(m.num_actual_tokens))
        plain = self._prefill if m.num_prefills else self._decode
        if not m.num_spec_decodes:
            return plain(m, x)
        if not (m.num_prefills or m.num_decodes):
            return self._verify(m, x)
        for serve, rows in (self._verify, m.spec_token_indx), (plain, m.non_spec_token_indx):
            out = x.out.new_empty(len(rows), *x.out.shape[1:])
            serve(m, Tokens._make([*(whole.index_select(0, rows) for whole in x[:3]), out]))
            x.out.index_copy_(0, rows, out)

    def _convolve_steps(self, qkv: Tensor, slots: Tensor, **drafts: Any) -> Tensor:
        filters = self.weight, self.bias, self.activation
        return causal_conv1d.causal_conv1d_update(
            qkv, self.conv_states, *filters, slots, out=torch.empty_like(qkv), **drafts
        )

    def _step(self, x: Tokens, slots: Tensor, **drafts: Any) -> None:
        rules.step(x[:3], self.gate, x.out, self.pool, slots, first_slot=_FIRST_SLOT, **drafts)

    def _decode(self, m: Any, x: Tokens) -> None:
        slots = m.non_spec_state_indices_tensor[: len(x.qkv)]
        self._step(x._replace(qkv=self._convolve_steps(x.qkv, slots)), slots)

    def _verify(self, m: Any, x: Tokens) -> None:
        """Each draft token has a slot, and a sequence resumes from the last accepted one."""
        slots, number = m.spec_state_indices_tensor, m.num_spec_decodes
        qkv = self._convolve_steps(
            x.qkv,
            slots[:number, 0],
            num_accepted_tokens=m.num_accepted_tokens,
            query_start_loc=m.spec_query_start_loc,
            max_query_len=slots.shape[1],
        )
        offsets = m.spec_query_start_loc[: number + 1]
        self._step(x._replace(qkv=qkv), slots, offsets=offsets, resume=m.num_accepted_tokens)

    def _fuses_convolution(self, qkv: Tensor) -> bool:
        """Whether the server has a kernel that also normalises q and k, and activates the gates."""
        (A_log, dt_bias, _, _), (_, _, value_dim, key_dim) = self.gate, self.pool.shape
        plain = self.bias is None and self.activation in ("silu", "swish")
        plain &= A_log.dtype == torch.float32 and dt_bias.numel() == A_log.numel()
        return plain and gdn_prefill_conv.gdn_prefill_conv_supported(
            qkv, self.weight, self.conv_states, key_dim, value_dim
        )

    def _convolve_fused(self, x: Tokens, batch: dict[str, Tensor]) -> rules.Tokens:
        (A_log, dt_bias, _, doubles_beta), (_, heads, _, dim) = self.gate, self.pool.shape
        tokens = gdn_prefill_conv.gdn_prefill_conv(
            *(x.qkv, self.weight, self.conv_states),
            **batch,
            a=x.a,
            b=x.b,
            A_log=A_log,
            dt_bias=dt_bias,
            num_k_heads=(x.qkv.shape[1] // dim - heads) // 2,
            head_dim=dim,
            beta_scale=2.0 if doubles_beta else 1.0,
        )
        return tuple(part[None] for part in tokens)

    def _prefill(self, m: Any, x: Tokens) -> None:
        """Any decodes come first, and are stepped."""
        offsets, slots = m.non_spec_query_start_loc, m.non_spec_state_indices_tensor
        batch = {"query_start_loc": offsets, "cache_indices": slots}
        batch["has_initial_state"] = m.has_initial_state
        decodes, skipped, gate = m.num_decodes, m.num_decode_tokens, None
        if not decodes and self._fuses_convolution(x.qkv):
            tokens = self._convolve_fused(x, batch)
        else:
            filters = self.weight, self.bias, self.conv_states
            qkv = causal_conv1d.causal_conv1d_fn(
                x.qkv.T, *filters, **batch, activation=self.activation, metadata=m
            )
            convolved, gate = x._replace(qkv=qkv.T), self.gate
            tokens = convolved.at(slice(skipped, None))[:3]
            if decodes:
                self._step(convolved.at(slice(skipped)), slots)

        offsets, kept = offsets[decodes:], {}
        if m.checkpoint is not None:
            kept["checkpoint_tokens"] = m.checkpoint.checkpoint_offsets[decodes:]
            kept["checkpoints"] = self.pool.new_empty(len(offsets) - 1, *self.pool.shape[1:])
        self._scan(
            *(tokens, gate, x.out[skipped:], slots[decodes:]),
            offsets - skipped if decodes else offsets,
            continues=m.has_initial_state[decodes:],
            **kept,
        )
        if kept:
            self.layer._checkpoint_exporter.export(
                dataclasses.replace(
                    m.checkpoint,
                    checkpoint_offsets=kept["checkpoint_tokens"],
                    state_indices=m.checkpoint.state_indices[decodes:],
                ),
                raw_qkv=x.qkv,
                conv_state=self.conv_states,
                cu_seqlens=offsets,
                recurrent_checkpoint=kept["checkpoints"],
                recurrent_state=self.pool,
            )

    def _scan(self, tokens: Any, gate: Any, out: Tensor, *batch: Tensor, **options: Any) -> None:
        # Kernels are specialised by alignment, which in a slice depends on the batch.
        tokens = tuple(x.clone() if x.data_ptr() % ALIGNMENT else x for x in tokens)
        options |= {"first_slot": _FIRST_SLOT, "least_tokens": 1, "unit_keys": gate is None}
        rules.prefill(tokens, gate, out[None], self.pool, *batch, **options)

    def warm_up(self, x: Tokens) -> None:
        """Compile the rule's kernels for tokens that are laid out like these. All slots pad."""
        x = x.at(slice(1))._replace(qkv=x.qkv.new_zeros(1, x.qkv.shape[1]))
        slots = torch.zeros(1, 1 + self.layer.num_spec, dtype=torch.int32, device=x.qkv.device)
        offsets = torch.arange(2, dtype=torch.int32, device=slots.device)
        variants: list[tuple[Any, Any]] = [(x[:3], self.gate)]
        if self._fuses_convolution(x.qkv):
            batch = {"query_start_loc": offsets, "cache_indices": slots[:, 0]}
            batch["has_initial_state"] = slots[:, 0] > 0
            variants.append((self._convolve_fused(x, batch), None))
        for tokens, gate in variants:
            self._scan(tokens, gate, x.out, slots[:, 0], offsets, continues=slots[:, 0] > 0)
            if self.layer.get_cache_checkpoint_alignment() is not None:
                kept = {"checkpoints": self.pool[:1].clone(), "checkpoint_tokens": slots[:, 0]}
                kept["continues"] = slots[:, 0] > 0
                self._scan(tokens, gate, x.out, slots[:, 0], offsets, **kept)
        self._step(x, slots[:, 0])
        gathered = x._replace(a=x.a.clone(), b=x.b.clone())  # as beside a prefill
        for drafts in (x, gathered) if self.layer.num_spec else ():
            self._step(drafts, slots, offsets=offsets, resume=slots[:, 0] + 1)
