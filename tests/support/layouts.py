"""Ways to hold the same values in memory. Each takes a 4-d tensor."""

import torch


def _offset(values):
    return values.new_zeros(values.numel() + 1)[1:].view(values.shape).copy_(values)


def _sliced(values):
    return values.new_zeros(*values.shape[:-1], 2 * values.shape[-1])[..., ::2].copy_(values)


def _odd_unit_strides(values):
    values = values.clone(memory_format=torch.contiguous_format)
    strides = [
        17 if size == 1 else s for size, s in zip(values.shape, values.stride(), strict=True)
    ]
    return values.as_strided(values.shape, strides)


LAYOUTS = {
    "contiguous": torch.clone,
    "channels_last": lambda values: values.clone(memory_format=torch.channels_last),
    "transposed": lambda values: values.transpose(0, 3).contiguous().transpose(0, 3),
    "offset": _offset,
    "sliced": _sliced,
    "odd_unit_strides": _odd_unit_strides,
    "negated": lambda values: torch._neg_view(-values),
}
