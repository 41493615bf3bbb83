"""Making a parameter's state, and bringing it into a format, a layout and a device."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from . import _C, _formats, _tensors, _threads
from ._formats import Encoding

Entry = dict[str, Any]


@dataclasses.dataclass
class Builder:
    """Builds the state of `param` from a checked entry, which it leaves as it is."""

    param: Tensor
    source: Mapping[str, Any]
    schema: _C.Schema
    # Whether a tensor of the source that needs no change may be used without a copy.
    may_share: Callable[[str], bool]

    def build(
        self,
        format: _formats.Format,
        names: tuple[str, ...],
        count: Tensor | float,
        new_id: Callable[[], int],
    ) -> Entry:
        """The step count, these buffers, and what else the format needs."""
        entry = {"step": self._flat("step", count, (), torch.float32)}
        for name in names:
            entry.update(self.buffer(name, format.encoding))
        if format.has_master:
            # Zeros agree with no weight but zero, so a new master starts from its parameter.
            key, dtype = _formats.MASTERS[self.param.dtype]
            entry[key] = self._like_param(key, dtype)
        if format.stochastic or (names and format.encoding is not Encoding.PLAIN):
            given = self.source.get(_formats.RANDOM_ID)
            value = new_id() if given is None else given
            entry[_formats.RANDOM_ID] = self._flat(_formats.RANDOM_ID, value, (), torch.int32)
        return entry

    def buffer(self, name: str, encoding: Encoding) -> dict[str, Tensor]:
        [found] = _formats.encodings_in(self.source, name) or [encoding]
        key, *scales_key = encoding.keys(name)
        dtype = encoding.dtype(self.param)
        if found is encoding:
            return {key: self._like_param(key, dtype), **{k: self._scales(k) for k in scales_key}}
        if found is Encoding.BLOCKS:
            return {key: self._filled(dtype, self._decoded(name))}
        values = self.source[found.keys(name)[0]]
        if encoding is not Encoding.BLOCKS:
            return {key: self._filled(dtype, values)}

        codes, scales = self._filled(dtype, None), self._scales(scales_key[0])
        plain = _tensors.conform(values, codes, torch.float32)
        _C.encode_state(plain, codes, scales, self._is_signed(name), _threads.thread_count())
        return {key: codes, scales_key[0]: scales}

    def master_weight(self) -> Tensor:
        """A new tensor with the weights that the next step starts from."""
        weights = self._filled(Encoding.PLAIN.dtype(self.param), self.param)
        key, dtype = _formats.MASTERS.get(self.param.dtype, ("", torch.float32))
        if key in self.source:
            plain = _tensors.local_part(weights)
            param = _tensors.conform(self._local, plain, self.param.dtype)
            master = _tensors.conform(_tensors.local_part(self.source[key]), plain, dtype)
            _C.decode_weights(plain, param, master, _threads.thread_count())
        return weights

    @property
    def _local(self) -> Tensor:
        local: Tensor = _tensors.local_part(self.param)
        return local

    def _is_signed(self, name: str) -> bool:
        return name in self.schema.signed_buffers

    def _decoded(self, name: str) -> Tensor:
        codes_key, scales_key = Encoding.BLOCKS.keys(name)
        plain = torch.empty(self.param.shape, dtype=torch.float32, device=self._local.device)
        codes = _tensors.conform(self.source[codes_key], plain, torch.uint8)
        scales, signed = self._scales(scales_key), self._is_signed(name)
        _C.decode_state(plain, codes, scales, signed, _threads.thread_count())
        return plain

    def _filled(self, dtype: torch.dtype, values: Tensor | None) -> Tensor:
        """A new dense tensor in the parameter's layout, sharded as it is. None gives zeros."""
        if values is None:
            return torch.zeros_like(self.param.detach(), dtype=dtype)
        tensor = torch.empty_like(self.param.detach(), dtype=dtype)
        _tensors.local_part(tensor).copy_(_tensors.local_part(values).detach())
        return tensor

    def _like_param(self, key: str, dtype: torch.dtype) -> Tensor:
        given: Tensor | None = self.source.get(key)
        if given is not None and given.dtype == dtype and self.may_share(key):
            dense = self._local
            if not _tensors.is_direct(dense):  # then it is updated through a copy of this layout
                dense = torch.empty_like(dense.detach(), dtype=torch.uint8)
            if _tensors.is_laid_out_like(_tensors.local_part(given), dense):
                return given
        return self._filled(dtype, given)

    def _scales(self, key: str) -> Tensor:
        shape = (_formats.count_of_scales(self.param),)
        return self._flat(key, self.source.get(key, 0), shape, torch.int16)

    def _flat(
        self, key: str, value: Tensor | float, shape: tuple[int, ...], dtype: torch.dtype
    ) -> Tensor:
        device = self._local.device
        if not isinstance(value, Tensor):
            return torch.full(shape, value, dtype=dtype, device=device)
        fits = (value.shape, value.dtype, value.device) == (shape, dtype, device)
        if fits and type(value) is Tensor and value.is_contiguous() and self.may_share(key):
            return value
        values = _tensors.local_part(value).detach().reshape(shape)
        return torch.empty(shape, dtype=dtype, device=device).copy_(values)
