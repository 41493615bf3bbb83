import enum
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

CUDA_VERSION: str
CUDA_ARCHITECTURES: str
SCALE_BLOCK: int
MIN_QUANTIZED_SIZE: int
RING_SLOTS: int
GRANULE: int

def active_isa() -> str: ...
def built_isas() -> dict[str, bool]: ...
def plan_launches(
    sizes: list[int], tile: int, max_tensors: int, max_tiles: int, /
) -> list[tuple[int, int, int]]: ...
def plan_chunks(
    tensors: list[tuple[int, int]], chunk_bytes: int, /
) -> list[list[tuple[int, int, int, int]]]: ...
def encode_state(
    plain: Tensor, codes: Tensor, scales: Tensor, signed: bool, threads: int, /
) -> None: ...
def decode_state(
    plain: Tensor, codes: Tensor, scales: Tensor, signed: bool, threads: int, /
) -> None: ...
def decode_weights(plain: Tensor, param: Tensor, master: Tensor, threads: int, /) -> None: ...

class Schema:
    @property
    def buffers(self) -> tuple[str, ...]: ...
    @property
    def required_buffers(self) -> tuple[str, ...]: ...
    @property
    def signed_buffers(self) -> tuple[str, ...]: ...
    def buffers_for(
        self, group: dict[str, Any], defaults: dict[str, Any], /
    ) -> tuple[str, ...]: ...
    def check(self, group: dict[str, Any], defaults: dict[str, Any], index: int, /) -> None: ...

ADAM: Schema
SGD: Schema
LAMB: Schema

class Route(enum.Enum):
    RESIDENT = 0
    ON_CPU = 1
    ON_GPU = 2

class Homes:
    def __init__(self, has_cpu_parameters: bool, /) -> None: ...
    def set(self, param: Tensor, gpu: int, route: Route, address: int, /) -> None: ...

class Pages:
    def __init__(self, size: int, file: int, /) -> None: ...
    def pin(self, gpu: int, /) -> None: ...

class Call:
    def devices(self) -> list[int]: ...
    def count(self, part: int, /) -> int: ...
    def origins(self, part: int, /) -> list[int]: ...
    def overlap(self, with_inputs: bool) -> tuple[int, int] | None: ...
    def norm(self, part: int, order: float, per_tensor: bool, out: Tensor, /) -> None: ...

class Step(Call):
    def __init__(
        self,
        schema: Schema,
        groups: list[dict[str, Any]],
        defaults: dict[str, Any],
        state: Mapping[Tensor, Any],
        master_by_default: bool,
        homes: Homes | None,
        resolve: Callable[
            [int, int, tuple[str, ...]], tuple[Tensor, Tensor, dict[str, Tensor], bool, Route]
        ],
        threads: int,
        /,
    ) -> None: ...
    def params(self) -> list[Tensor]: ...
    def apply(
        self,
        norm: Tensor | float,
        loss_scale: Tensor | float,
        overflow: Tensor | float,
        max_norm: float,
        skip_nonfinite: bool,
        norm_out: Tensor | None,
        skipped_out: Tensor,
        ratios: list[Tensor],
        make_ring: Callable[[int, Route, int], Tensor] | None,
        /,
    ) -> None: ...
    def routes(self) -> list[Route]: ...
    def has_started(self) -> bool: ...
    def offload(self) -> None: ...
    def wait(self) -> None: ...

class Sweep(Call):
    def __init__(
        self,
        inputs: list[Tensor],
        outputs: list[Tensor],
        resolve: Callable[[int], tuple[Tensor, Tensor]],
        threads: int,
        /,
    ) -> None: ...
    def scale(self, factor: Tensor | float, flags: list[Tensor], /) -> None: ...
