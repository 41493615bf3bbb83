"""Making a parameter's state, and bringing it into a format, a layout and a device."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._options.rule_spec import Initial
from .._runtime.threads import thread_count
from .._tensors import layouts, shards
from . import formats, geometry, masters, sides
from .formats import Encoding
from .location import Location
from .random_ids import RandomIds

Entry = dict[str, Any]


@dataclasses.dataclass
class Builder:
    """Builds the state of `param` from a checked entry, which it leaves as it is.

    For a DTensor, each array of that entry is spread as the parameter is, or else is whole.
    """

    param: Tensor
    source: Mapping[str, Any]
    schema: _C.Schema
    precision: _C.GroupPrecision
    # Whether a tensor of the source that needs no change may be used without a copy.
    may_share: Callable[[str], bool]
    location: Location
    # Whether the group's precision may round at random, which decides the layout of a shard.
    may_be_random: bool = False
    # What new buffers start from, if not zero.
    initial: Mapping[str, Initial] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self._local: Tensor = shards.local_part(self.param)
        self._strides = geometry.kernel_strides(self.param, self.may_be_random)

    def build(self, format: formats.Format, count: Tensor | float, random_ids: RandomIds) -> Entry:
        entry = {}
        for array in format.others:
            key, dtype = array.key, formats.dtype_of(array, self.param)
            if key == formats.AVERAGE and key not in self.source:
                entry[key] = self._new_average(format, dtype)
            elif array.extent != _C.Extent.ONE:
                # Zeros agree with no weight but zero, so a new master starts from its parameter.
                entry[key] = self._like_param(key, dtype)
            elif key == formats.AVERAGE_COUNT:
                entry[key] = self._counter(key, self._updates_of_average(count), dtype)
            else:
                given = self.source.get(key) if key == formats.RANDOM_ID else count
                value = random_ids.of(self.param) if given is None else given
                entry[key] = self._counter(key, value, dtype)
        for name, encoding in format.buffers.items():
            entry.update(self.buffer(name, encoding))
        return entry

    def buffer(self, name: str, encoding: Encoding) -> dict[str, Tensor]:
        """The buffer's arrays in that encoding: kept, converted or new."""
        if name not in self.schema.side_spaces:
            return self._buffer_like_param(name, encoding)
        outline = sides.outline(
            self.schema.side_spaces[name], self.param, self.precision, self._strides
        )
        builder = dataclasses.replace(self, param=outline, may_be_random=False)
        return Builder._buffer_like_param(builder, name, encoding)

    def _updates_of_average(self, count: Tensor | float) -> Tensor | float:
        """An average that has not counted them is as old as the state."""
        if formats.AVERAGE not in self.source:
            return 0.0
        # The sum is a new tensor, so that the two counts share no memory.
        return self.source[key] if (key := formats.AVERAGE_COUNT) in self.source else count + 0

    def _new_average(self, format: formats.Format, dtype: torch.dtype) -> Tensor:
        """The weights as they are now."""
        weights = self.param
        for array in format.others:
            if array.key in self.source and array.key in formats.MASTER_KEYS:
                weights = masters.read(self.param, self.source[array.key])
        return shards.spread_like(self.param, self._filled(dtype, shards.local_part(weights)))

    def _buffer_like_param(self, name: str, encoding: Encoding) -> dict[str, Tensor]:
        found = next(iter(formats.encodings_in(self.source, name)), None)
        values, *scales = encoding
        key, dtype = values.key, formats.dtype_of(values, self.param)
        if found[0].key == key if found else not self.initial.get(name):
            return {array.key: self._array(array) for array in encoding}
        given = self._values(name, found) if found else self._initial(name)
        if not scales:
            is_decoded = found is not None and len(found) > 1
            is_own = is_decoded and given.nbytes == given.untyped_storage().nbytes()
            if not (is_own and self._fits(given, dtype, self._strides)):
                given = self._filled(dtype, given)
            return {key: shards.spread_like(self.param, given)}

        arrays = {array.key: self._array(array) for array in encoding}
        codes, grid = map(shards.local_part, arrays.values())
        plain = given
        is_alike = (given.dtype, given.device) == (torch.float32, self.location.device)
        if not (is_alike and layouts.has_strides(given, self._strides)):
            plain = self._empty_plain(self._local.shape, self._strides).copy_(given)
        is_signed = name in self.schema.signed_buffers
        _C.encode_state(plain, values.encoding, codes, grid, is_signed, thread_count())
        return arrays

    def _initial(self, name: str) -> Tensor:
        if callable(initial := self.initial[name]):
            return initial(self.param)
        value = initial * (1 + 1j if self.param.is_complex() else 1)
        dtype = formats.plain_dtype(self.param)
        return torch.full((), value, dtype=dtype, device=self.location.device).expand(
            self._local.shape
        )

    def _values(self, name: str, found: Encoding) -> Tensor:
        """This rank's part of the source's buffer, as floats."""
        stored, *scales = (self.source[array.key] for array in found)
        if not scales:
            return shards.own_part(stored, self.param)
        coded = geometry.coded_tensor(self.param, stored)
        shape, device = shards.local_part(coded).shape, self.location.device
        plain = self._empty_plain(shape, geometry.strides_for_blocks(shape, found[0].blocks))
        codes, grid = (
            layouts.conform(shards.local_part(given), plain, torch.uint8)
            if array.extent == _C.Extent.EACH_ELEMENT
            else _own_blocks(given, coded, array)
            .to(device, formats.dtype_of(array, coded))
            .resolve_neg()
            .contiguous()
            for array, given in zip(found, (stored, *scales), strict=True)
        )
        is_signed = name in self.schema.signed_buffers
        _C.decode_state(plain, found[0].encoding, codes, grid, is_signed, thread_count())
        return plain if shards.is_sharded(stored) else shards.own_part(plain, self.param)

    def _empty_plain(self, shape: torch.Size, strides: tuple[int, ...]) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=torch.float32, device=self.location.device)

    def _filled(self, dtype: torch.dtype, values: Tensor | None) -> Tensor:
        """A new tensor like this rank's part of the parameter. None gives zeros."""
        return self.location.new(self._local.shape, self._strides, dtype, values)

    def _like_param(self, key: str, dtype: torch.dtype) -> Tensor:
        """The source's tensor if the kernels can take it as it is; otherwise a copy, or zeros."""
        given: Tensor | None = self.source.get(key)
        if given is not None and self._may_keep(key, given, dtype, self._strides):
            return shards.as_base_class(given)
        values = None if given is None else shards.own_part(given, self.param)
        return shards.spread_like(self.param, self._filled(dtype, values))

    def _array(self, array: _C.StateArray) -> Tensor:
        """As _like_param, also for an array that has items for each block."""
        key, dtype = array.key, formats.dtype_of(array, self.param)
        if array.extent != _C.Extent.EACH_BLOCK:
            return self._like_param(key, dtype)
        given: Tensor | None = self.source.get(key)
        whole = geometry.shape_by_blocks(self.param, array)
        shape = geometry.own_shape(self.param, whole)
        strides = layouts.strides_in_order(shape, range(len(shape)))
        is_alike = given is not None and given.shape == whole
        if given is not None and is_alike and self._may_keep(key, given, dtype, strides):
            return shards.as_base_class(given)
        values = None if given is None else _own_blocks(given, self.param, array).reshape(shape)
        local = self.location.new(shape, strides, dtype, values)
        return shards.spread_like(self.param, local, whole)

    def _may_keep(
        self, key: str, given: Tensor, dtype: torch.dtype, strides: tuple[int, ...]
    ) -> bool:
        return (
            shards.is_sharded(given) == shards.is_sharded(self.param)
            and self._fits(shards.local_part(given), dtype, strides)
            and self.may_share(key)
        )

    def _fits(self, local: Tensor, dtype: torch.dtype, strides: tuple[int, ...]) -> bool:
        is_alike = local.dtype == dtype and layouts.has_strides(local, strides)
        return is_alike and self.location.holds(local)

    def _counter(self, key: str, value: Tensor | float, dtype: torch.dtype) -> Tensor:
        device = self.location.device
        if not isinstance(value, Tensor):
            return torch.full((), value, dtype=dtype, device=device)
        fits = (value.shape, value.dtype, value.device) == ((), dtype, device)
        if fits and type(value) is Tensor and self.may_share(key):
            return value
        values = shards.local_part(value).detach().reshape(())
        return torch.empty((), dtype=dtype, device=device).copy_(values)


def _own_blocks(given: Tensor, tensor: Tensor, array: _C.StateArray) -> Tensor:
    """The items for this rank's part of `tensor`. Whole scales may come in any shape."""
    if not shards.is_sharded(given):
        given = given.reshape(geometry.shape_by_blocks(tensor, array))
    return shards.own_part(given, tensor)
