from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, ClassVar, type_check_only

from torch import Tensor

@type_check_only
class _Metaclass(type): ...

@type_check_only
class _Bound(metaclass=_Metaclass): ...

GPU_PLATFORM: str  # "CUDA", "HIP", or "" with no GPU code
GPU_VERSION: str
GPU_ARCHITECTURES: str
GPU_IS_PORTABLE: bool  # whether it makes the choices of a HIP build
SCALE_BLOCK: int
UNKNOWN_SIZE: int
READS_TENSOR_FIELDS: bool
TRUST_RATIO: int
MAP_LEVELS: int
RING_BUFFERS: int
GRANULE: int
MAX_STATES: int
MAX_OWN_OPTIONS: int
SCALARS_HEAD_BYTES: int
ITERATION_OPTIONS: int
ITERATION_BYTES: int

def connect(libraries: ModuleType, admit: Callable[[int], None], /) -> None: ...
def state_dtype_name(value: object, /) -> str | None: ...
def active_isa() -> str: ...
def built_isas() -> dict[str, bool]: ...
def plan_launches(
    sizes: list[int], tile: int, max_tensors: int, max_tiles: int, /
) -> list[tuple[int, int, int]]: ...
def plan_chunks(
    tensors: list[tuple[int, int]], chunk_bytes: int, /
) -> list[list[tuple[int, int, int, int]]]: ...
def encode_state(
    plain: Tensor, encoding: Encoding, codes: Tensor, scales: Tensor, signed: bool, threads: int, /
) -> None: ...
def decode_state(
    plain: Tensor, encoding: Encoding, codes: Tensor, scales: Tensor, signed: bool, threads: int, /
) -> None: ...
def encode_weights(plain: Tensor, param: Tensor, master: Tensor, threads: int, /) -> None: ...
def decode_weights(plain: Tensor, param: Tensor, master: Tensor, threads: int, /) -> None: ...

class Space(_Bound):
    TENSOR: ClassVar[Space]
    MATRICES: ClassVar[Space]
    ROWS: ClassVar[Space]
    COLUMNS: ClassVar[Space]
    ELEMENTS: ClassVar[Space]
    def __int__(self) -> int: ...

class Role(_Bound):
    GRADIENT: ClassVar[Role]
    WEIGHTS: ClassVar[Role]
    ANY_DIRECTION: ClassVar[Role]
    DIRECTION: ClassVar[Role]
    UNIT_DIRECTION: ClassVar[Role]
    ORTHOGONAL_DIRECTION: ClassVar[Role]
    AVERAGE: ClassVar[Role]
    def __int__(self) -> int: ...

def buffer_role(index: int, /) -> int: ...

class Exchange(_Bound):
    SUMS: ClassVar[Exchange]
    MATRICES: ClassVar[Exchange]

class Fold(_Bound):
    ADD: ClassVar[Fold]
    ADD_SQUARES: ClassVar[Fold]
    MAX: ClassVar[Fold]
    @property
    def name(self) -> str: ...
    def __int__(self) -> int: ...

class SlotKind(_Bound):
    SUM: ClassVar[SlotKind]
    KEPT: ClassVar[SlotKind]
    STORED: ClassVar[SlotKind]
    LENGTH: ClassVar[SlotKind]
    def __int__(self) -> int: ...

class Slot(_Bound):
    def __init__(self, kind: SlotKind, space: Space, index: int, fold: Fold, /) -> None: ...
    @property
    def kind(self) -> SlotKind: ...
    @property
    def space(self) -> Space: ...
    @property
    def index(self) -> int: ...
    @property
    def fold(self) -> Fold: ...

class Extent(_Bound):
    ONE: ClassVar[Extent]
    EACH_ELEMENT: ClassVar[Extent]
    EACH_BLOCK: ClassVar[Extent]
    SIDE: ClassVar[Extent]

class BlockOrder(_Bound):
    ROW_MAJOR: ClassVar[BlockOrder]
    CHANNELS_LAST: ClassVar[BlockOrder]
    NONE: ClassVar[BlockOrder]

class StateArray(_Bound):
    @property
    def key(self) -> str: ...
    @property
    def extent(self) -> Extent: ...
    @property
    def dtype(self) -> str | None: ...
    @property
    def blocks(self) -> BlockOrder: ...
    @property
    def encoding(self) -> Encoding: ...
    @property
    def items_in_block(self) -> int: ...
    @property
    def space(self) -> Space: ...

class Encoding(_Bound):
    PLAIN: ClassVar[Encoding]
    BFLOAT16: ClassVar[Encoding]
    INT8: ClassVar[Encoding]
    INT4: ClassVar[Encoding]

MASTERS: dict[str, StateArray]
RANDOM_ID: StateArray
AVERAGE: StateArray
AVERAGE_COUNT: StateArray

def encodings_of(buffer: str, /) -> list[list[StateArray]]: ...

class GroupPrecision(_Bound):
    def buffers_for(self, ndim: int, /) -> tuple[str, ...]: ...
    def dimensions_seen(self, shape: Sequence[int], /) -> int: ...
    def axes_of(self, shape: Sequence[int], /) -> tuple[tuple[int, ...], tuple[int, ...]]: ...
    def cuts_blocks(self, shape: Sequence[int], /) -> bool: ...
    def program_for(self, ndim: int, /) -> Program | None: ...
    def passes_for(self, ndim: int, /) -> list[tuple[list[Role | str], list[Role | str]]]: ...
    @property
    def averages(self) -> bool: ...
    @property
    def may_be_random(self) -> bool: ...
    @property
    def is_coded(self) -> bool: ...
    def describe_state(
        self,
        dtype: str,
        size: int,
        blocks: BlockOrder,
        what: str,
        buffers: tuple[str, ...],
        /,
    ) -> tuple[dict[str, list[StateArray]], list[StateArray]]: ...

class Reading(_Bound):
    UNSAID: ClassVar[Reading]
    FLATTEN: ClassVar[Reading]
    BATCH: ClassVar[Reading]

class MatrixOptions(_Bound):
    @property
    def rounds(self) -> list[list[float]]: ...
    @property
    def reading(self) -> Reading: ...
    @property
    def split_sizes(self) -> list[int]: ...

def stable_stretches(rounds: list[list[float]], /) -> list[int]: ...

class Schema(_Bound):
    least_factored: int
    avoids_masters: bool
    @property
    def buffers(self) -> tuple[str, ...]: ...
    def required_buffers(self, ndim: int, /) -> tuple[str, ...]: ...
    def flattens(self, ndim: int, /) -> bool: ...
    @property
    def side_spaces(self) -> dict[str, Space]: ...
    @property
    def depends_on_shapes(self) -> bool: ...
    @property
    def exchanges(self) -> list[Exchange]: ...
    @property
    def signed_buffers(self) -> tuple[str, ...]: ...
    @property
    def fallback(self) -> Schema | None: ...
    @property
    def is_elementwise(self) -> bool: ...
    def matrix_options(
        self, group: dict[str, Any], defaults: dict[str, Any], index: int, /
    ) -> MatrixOptions | None: ...
    def take_ranges_of(self, model: Schema, /) -> None: ...
    def for_group(self, group: Mapping[str, Any], /) -> Schema: ...
    def precision_of(
        self, group: dict[str, Any], defaults: dict[str, Any], index: int, /
    ) -> GroupPrecision: ...
    def check(self, group: dict[str, Any], defaults: dict[str, Any], index: int, /) -> None: ...

ADAM: Schema
SGD: Schema
LAMB: Schema
DEEPSPEED_LAMB: Schema
LION: Schema
ADAGRAD: Schema
MUON: Schema
ADAFACTOR: Schema
APEX_ADAGRAD: Schema
DEEPSPEED_ADAGRAD: Schema

class Compiled(_Bound): ...

class Formula(_Bound):
    def __init__(
        self, inputs: int, calls: list[tuple[str, list[int]]], outputs: list[int], /
    ) -> None: ...
    def evaluate(self, gpu: int, inputs: list[Any], outputs: list[Tensor], /) -> None: ...

class Program(_Bound):
    def __init__(
        self,
        scalars_bytes: int,
        buffers: int,
        flattens: bool,
        compile: Callable[[int, int, bool], Compiled],
        /,
    ) -> None: ...
    @property
    def iterates(self) -> bool: ...
    @property
    def looks_at_matrices(self) -> bool: ...
    @property
    def exchanges(self) -> list[Exchange]: ...
    def sums_before(self, exchange: int, /) -> list[tuple[Space, Slot]]: ...
    def add_exchange(self, kind: Exchange, /) -> None: ...
    def add_pass(
        self,
        space: Space,
        is_on_grid: bool,
        reads: int,
        writes: int,
        inputs: list[Slot],
        outputs: list[Slot],
        is_owners: bool,
        /,
    ) -> None: ...

def traced_schema(
    options: list[tuple[str, int, int, bool, int]],
    buffers: list[tuple[str, bool, Space, Encoding | None]],
    programs: list[Program | None],
    iteration_constants: dict[str, Any],
    iteration_keys: dict[str, str],
    /,
) -> Schema: ...
def headers() -> dict[str, str]: ...
def isa_flags() -> str: ...
def load_for_cpu(path: str, passes: int, /) -> Compiled: ...
def gpu_compiler_version() -> tuple[int, int]: ...
def gpu_compiler_targets() -> list[str]: ...
def compile_for_gpu(source: str, options: list[str], /) -> bytes: ...
def load_for_gpu(gpu: int, image: bytes, passes: int, /) -> Compiled: ...

class Route(_Bound):
    RESIDENT: ClassVar[Route]
    HOST_STATE_CPU_UPDATE: ClassVar[Route]
    HOST_STATE_GPU_UPDATE: ClassVar[Route]

class StateLocations(_Bound):
    def __init__(self, has_cpu_parameters: bool, /) -> None: ...
    def set(self, param: Tensor, gpu: int, route: Route, addresses: int, /) -> None: ...

class HostBuffer(_Bound):
    def __init__(self, size: int, file: int, /) -> None: ...
    def pin(self, gpu: int, /) -> None: ...

class Call(_Bound):
    def devices(self) -> list[int]: ...
    def count(self, worklist: int, /) -> int: ...
    def origins(self, worklist: int, /) -> list[int]: ...
    def overlap(self, with_inputs: bool) -> tuple[int, int] | None: ...
    def norm(self, worklist: int, order: float, per_tensor: bool, out: Tensor, /) -> None: ...

class ShardGeometry(_Bound):
    def __init__(
        self,
        size: int,
        blocks: BlockOrder,
        is_in_order: bool,
        first: int,
        levels: list[tuple[int, int]],
        /,
    ) -> None: ...

class ShardGeometries(_Bound):
    def __init__(self, describe: Callable[[Tensor], ShardGeometry], /) -> None: ...

class PlanInputs(_Bound):
    def __init__(
        self,
        schema: Schema,
        groups: list[dict[str, Any]],
        defaults: dict[str, Any],
        state: Mapping[Tensor, Any],
        gradients: Mapping[int, Tensor | None] | None,
        host_memory_of: Callable[[Tensor], Tensor | None],
        unwrapped: Callable[[Tensor], Tensor],
        locations: StateLocations | None,
        sharded_type: type | None,
        geometries: ShardGeometries,
        resolve: Callable[[int, int], tuple[Tensor, Tensor, dict[str, Tensor], bool, Route]],
        keys_to_adopt: frozenset[str],
        adopt: Callable[[], None],
        threads: int,
        blocks: dict[int, int],
    ) -> None: ...

NORMS_REMEMBERED: int
SPIKE: float

class JudgeInputs(_Bound):
    def __init__(
        self,
        gpu: int,
        skipped_steps: Tensor,
        history: Tensor | None,
        deviations: float,
        norm: Tensor | float,
        loss_scale: Tensor | float,
        verdict: Tensor | None,
    ) -> None: ...

class StepInputs(_Bound):
    def __init__(
        self,
        norm: Tensor | float,
        loss_scale: Tensor | float,
        overflow: Tensor | float,
        max_norm: float,
        skip_nonfinite: bool,
        takes_statistics: bool,
        leaves_blocks: bool,
        grad_norm: Tensor | None,
        skipped: Tensor | None,
        staging: object,
        judged: JudgeInputs | None,
    ) -> None: ...

class Share(_Bound):
    def __init__(self, own_rows: list[int], whole_rows: int, whole_columns: int, /) -> None: ...

class Step(Call):
    def __init__(self, inputs: PlanInputs, /) -> None: ...
    def params(self) -> list[Tensor]: ...
    def group_starts(self) -> list[int]: ...
    def routes(self) -> list[Route]: ...
    def host_gradients(self) -> list[list[Tensor]]: ...
    def has_shards(self) -> bool: ...
    def inseparable(self) -> list[int]: ...
    def delegate(
        self, delegations: dict[int, tuple[int, Tensor, Share | None]], /
    ) -> list[int]: ...
    def calls_back(self) -> bool: ...
    def has_started(self) -> bool: ...
    def exchange_sums(self) -> None: ...
    def start(self, inputs: StepInputs, /) -> None: ...
    def blocks(self) -> list[int | None]: ...
    def update_block(self, worklist: int, /) -> None: ...
    def start_offloaded(self) -> None: ...
    def resume(self, exchange: int, wave: int = ..., is_after: bool = ...) -> None: ...
    def sums(self) -> list[Tensor | None]: ...
    def places(
        self, exchange: int, wave: int, /
    ) -> dict[int, tuple[int, list[list[tuple[int, int]]]]]: ...
    def tensor_sums(self, first: int, count: int, /) -> list[tuple[list[Tensor], Tensor]]: ...
    def wait(self) -> None: ...

class Orthogonalization(Call):
    def __init__(self, schema: Schema, defaults: dict[str, Any], threads: int, /) -> None: ...
    def add(self, direction: Tensor, group: dict[str, Any], applies_gain: bool, /) -> None: ...
    def run(self) -> None: ...

class SymmetricKernelUse(_Bound):
    NEVER: ClassVar[SymmetricKernelUse]
    WHERE_IT_GAINS: ClassVar[SymmetricKernelUse]
    ALWAYS: ClassVar[SymmetricKernelUse]

def increment_versions(tensors: list[Tensor], /) -> None: ...
def use_symmetric_kernel(use: SymmetricKernelUse, /) -> None: ...

class ListOp(Call):
    def __init__(
        self,
        inputs: list[Tensor],
        outputs: list[Tensor],
        resolve: Callable[[int], tuple[Tensor, Tensor]],
        threads: int,
        /,
    ) -> None: ...
    def add_noise(self, std: Tensor | float, seeds: list[int], /) -> None: ...
    def scale(self, factor: Tensor | float, flags: list[Tensor], /) -> None: ...
