"""Making a parameter's state, and bringing it into a format, a layout and a device."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from . import _C, _formats, _shards, _tensors, _threads
from ._formats import Encoding
from ._home import Home
from ._random_ids import RandomIds

Entry = dict[str, Any]


@dataclasses.dataclass
class Builder:
    """Builds the state of `param` from a checked entry, which it leaves as it is."""

    param: Tensor
    source: Mapping[str, Any]
    schema: _C.Schema
    # Whether a tensor of the source that needs no change may be used without a copy.
    may_share: Callable[[str], bool]
    home: Home
    # What new buffers start from, if not zero.
    initial: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def build(
        self,
        format: _formats.Format,
        names: tuple[str, ...],
        count: Tensor | float,
        random_ids: RandomIds,
    ) -> Entry:
        """The step count, these buffers, and what else the format needs."""
        entry = {"step": self._counter("step", count, torch.float32)}
        for name in names:
            entry.update(self.buffer(name, format.encoding))
        if format.has_master:
            # Zeros agree with no weight but zero, so a new master starts from its parameter.
            key, dtype = _formats.MASTERS[self.param.dtype]
            entry[key] = self._like_param(key, dtype)
        if format.is_random(len(names)):
            given = self.source.get(_formats.RANDOM_ID)
            value = random_ids.of(self.param) if given is None else given
            entry[_formats.RANDOM_ID] = self._counter(_formats.RANDOM_ID, value, torch.int32)
        return entry

    def buffer(self, name: str, encoding: Encoding) -> dict[str, Tensor]:
        found = next(iter(_formats.encodings_in(self.source, name)), None)
        key, *scales_key = encoding.keys(name)
        dtype = encoding.dtype(self.param)
        if found is encoding or (found is None and not self.initial.get(name)):
            return {key: self._like_param(key, dtype), **{k: self._scales(k) for k in scales_key}}
        if found is Encoding.BLOCKS:
            return {key: self._filled(dtype, self._decoded(name))}
        values = self.source[found.keys(name)[0]] if found else self._initial(name)
        if encoding is not Encoding.BLOCKS:
            return {key: self._filled(dtype, values)}

        codes, scales = self._filled(dtype, None), self._scales(scales_key[0])
        plain = _tensors.conform(values, codes, torch.float32)
        _C.encode_state(plain, codes, scales, self._is_signed(name), _threads.thread_count())
        return {key: codes, scales_key[0]: scales}

    def master_weight(self, has_master: bool) -> Tensor:
        """A new tensor with the weights that the next step starts from."""
        weights = self._filled(Encoding.PLAIN.dtype(self.param), self.param)
        key, dtype = _formats.MASTERS.get(self.param.dtype, ("", torch.float32))
        if has_master and key in self.source:
            plain = _shards.local_part(weights)
            param = _tensors.conform(self._local, plain, self.param.dtype)
            master = _tensors.conform(_shards.local_part(self.source[key]), plain, dtype)
            _C.decode_weights(plain, param, master, _threads.thread_count())
        return weights if _tensors.is_native(self._local) else weights.to(self._local.device)

    @property
    def _local(self) -> Tensor:
        local: Tensor = _shards.local_part(self.param)
        return local

    def _is_signed(self, name: str) -> bool:
        return name in self.schema.signed_buffers

    def _initial(self, name: str) -> Tensor:
        value = self.initial[name] * (1 + 1j if self.param.is_complex() else 1)
        dtype = Encoding.PLAIN.dtype(self.param)
        return torch.full((), value, dtype=dtype, device=self.home.device).expand(self._local.shape)

    def _decoded(self, name: str) -> Tensor:
        codes_key, scales_key = Encoding.BLOCKS.keys(name)
        plain = torch.empty(self.param.shape, dtype=torch.float32, device=self.home.device)
        codes = _tensors.conform(self.source[codes_key], plain, torch.uint8)
        scales = self.source[scales_key].to(plain.device).contiguous()
        _C.decode_state(plain, codes, scales, self._is_signed(name), _threads.thread_count())
        return plain

    def _filled(self, dtype: torch.dtype, values: Tensor | None) -> Tensor:
        """A new tensor like the parameter. None gives zeros."""
        tensor = self.home.new_like(self.param, dtype, zeroed=values is None)
        if values is not None:
            _shards.local_part(tensor).copy_(_shards.local_part(values).detach())
        return tensor

    def _like_param(self, key: str, dtype: torch.dtype) -> Tensor:
        given: Tensor | None = self.source.get(key)
        is_alike = given is not None and _shards.is_sharded(given) == _shards.is_sharded(self.param)
        if given is not None and is_alike and self._may_keep(key, _shards.local_part(given), dtype):
            dense = self._local
            if not _tensors.is_direct(dense):  # then it is updated through a copy of this layout
                dense = torch.empty_like(dense.detach(), dtype=torch.uint8)
            if _tensors.has_order_of(_shards.local_part(given), dense):
                return given
        return self._filled(dtype, given)

    def _scales(self, key: str) -> Tensor:
        given: Tensor | None = self.source.get(key)
        count = _formats.count_of_scales(self.param)
        if given is None:
            return self.home.zeros(count, torch.int16)
        if given.stride() == (1,) and self._may_keep(key, given, torch.int16):
            return given
        return self.home.zeros(count, torch.int16).copy_(given.reshape(count))

    def _may_keep(self, key: str, array: Tensor, dtype: torch.dtype) -> bool:
        return array.dtype == dtype and self.home.holds(array) and self.may_share(key)

    def _counter(self, key: str, value: Tensor | float, dtype: torch.dtype) -> Tensor:
        device = self.home.device
        if not isinstance(value, Tensor):
            return torch.full((), value, dtype=dtype, device=device)
        fits = (value.shape, value.dtype, value.device) == ((), dtype, device)
        if fits and type(value) is Tensor and self.may_share(key):
            return value
        values = _shards.local_part(value).detach().reshape(())
        return torch.empty((), dtype=dtype, device=device).copy_(values)
