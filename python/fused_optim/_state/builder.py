"""Making a parameter's state, and bringing it into a format, a layout and a device."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._runtime.threads import thread_count
from .._tensors import layouts, shards
from . import formats
from .formats import Encoding
from .location import Location
from .random_ids import RandomIds

Entry = dict[str, Any]


@dataclasses.dataclass
class Builder:
    """Builds the state of `param` from a checked entry, which it leaves as it is."""

    param: Tensor
    source: Mapping[str, Any]
    schema: _C.Schema
    # Whether a tensor of the source that needs no change may be used without a copy.
    may_share: Callable[[str], bool]
    location: Location
    # What new buffers start from, if not zero.
    initial: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def build(self, format: formats.Format, count: Tensor | float, random_ids: RandomIds) -> Entry:
        entry = {}
        for array in format.others:
            key, dtype = array.key, formats.dtype_of(array, self.param)
            if array.extent != _C.Extent.ONE:
                # Zeros agree with no weight but zero, so a new master starts from its parameter.
                entry[key] = self._like_param(key, dtype)
            else:
                given = self.source.get(key) if key == formats.RANDOM_ID else count
                value = random_ids.of(self.param) if given is None else given
                entry[key] = self._counter(key, value, dtype)
        for name, encoding in format.buffers.items():
            entry.update(self.buffer(name, encoding))
        return entry

    def buffer(self, name: str, encoding: Encoding) -> dict[str, Tensor]:
        """The buffer's arrays in that encoding: kept, converted or new."""
        found = next(iter(formats.encodings_in(self.source, name)), None)
        values, *scales = encoding
        key, dtype = values.key, formats.dtype_of(values, self.param)
        if found[0].key == key if found else not self.initial.get(name):
            return {key: self._like_param(key, dtype), **{a.key: self._scales(a) for a in scales}}
        if found and len(found) > 1:
            return {key: self._filled(dtype, self._decoded(name, found))}
        given = self.source[found[0].key] if found else self._initial(name)
        if not scales:
            return {key: self._filled(dtype, given)}

        codes, grids = self._filled(dtype, None), self._scales(scales[0])
        plain = layouts.conform(given, codes, torch.float32)
        _C.encode_state(plain, codes, grids, self._is_signed(name), thread_count())
        return {key: codes, scales[0].key: grids}

    def master_weight(self, has_master: bool) -> Tensor:
        """A new tensor with the weights that the next step starts from."""
        weights = self._filled(formats.plain_dtype(self.param), self.param)
        array = formats.MASTERS.get(self.param.dtype)
        if has_master and array and array.key in self.source:
            plain, stored = shards.local_part(weights), shards.local_part(self.source[array.key])
            param = layouts.conform(self._local, plain, self.param.dtype)
            master = layouts.conform(stored, plain, formats.dtype_of(array, self.param))
            _C.decode_weights(plain, param, master, thread_count())
        return weights if layouts.is_native(self._local) else weights.to(self._local.device)

    @property
    def _local(self) -> Tensor:
        local: Tensor = shards.local_part(self.param)
        return local

    def _is_signed(self, name: str) -> bool:
        return name in self.schema.signed_buffers

    def _initial(self, name: str) -> Tensor:
        value = self.initial[name] * (1 + 1j if self.param.is_complex() else 1)
        dtype = formats.plain_dtype(self.param)
        return torch.full((), value, dtype=dtype, device=self.location.device).expand(
            self._local.shape
        )

    def _decoded(self, name: str, encoding: Encoding) -> Tensor:
        codes_key, scales_key = (array.key for array in encoding)
        plain = torch.empty(self.param.shape, dtype=torch.float32, device=self.location.device)
        codes = layouts.conform(self.source[codes_key], plain, torch.uint8)
        scales = self.source[scales_key].to(plain.device).contiguous()
        _C.decode_state(plain, codes, scales, self._is_signed(name), thread_count())
        return plain

    def _filled(self, dtype: torch.dtype, values: Tensor | None) -> Tensor:
        """A new tensor like the parameter. None gives zeros."""
        tensor = self.location.new_like(self.param, dtype, zeroed=values is None)
        if values is not None:
            shards.local_part(tensor).copy_(shards.local_part(values).detach())
        return tensor

    def _like_param(self, key: str, dtype: torch.dtype) -> Tensor:
        """The source's tensor if the kernels can take it as it is; otherwise a copy, or zeros."""
        given: Tensor | None = self.source.get(key)
        is_alike = given is not None and shards.is_sharded(given) == shards.is_sharded(self.param)
        if given is not None and is_alike and self._may_keep(key, shards.local_part(given), dtype):
            dense = self._local
            if not layouts.is_direct(dense):  # then it is updated through a copy of this layout
                dense = torch.empty_like(dense.detach(), dtype=torch.uint8)
            if layouts.has_order_of(shards.local_part(given), dense):
                return given
        return self._filled(dtype, given)

    def _scales(self, array: _C.StateArray) -> Tensor:
        given: Tensor | None = self.source.get(array.key)
        count, dtype = formats.size_of(array, self.param), formats.dtype_of(array, self.param)
        if given is None:
            return self.location.zeros(count, dtype)
        if given.stride() == (1,) and self._may_keep(array.key, given, dtype):
            return given
        return self.location.zeros(count, dtype).copy_(given.reshape(count))

    def _may_keep(self, key: str, array: Tensor, dtype: torch.dtype) -> bool:
        return array.dtype == dtype and self.location.holds(array) and self.may_share(key)

    def _counter(self, key: str, value: Tensor | float, dtype: torch.dtype) -> Tensor:
        device = self.location.device
        if not isinstance(value, Tensor):
            return torch.full((), value, dtype=dtype, device=device)
        fits = (value.shape, value.dtype, value.device) == ((), dtype, device)
        if fits and type(value) is Tensor and self.may_share(key):
            return value
        values = shards.local_part(value).detach().reshape(())
        return torch.empty((), dtype=dtype, device=device).copy_(values)
