"""The table of optimizers that the tests run over, and what they share."""

import contextlib
import copy
import dataclasses
import io
import os
import subprocess
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from torch.utils import _pytree

import fused_optim
import reference
import rules
from fused_optim import _C, extras
from fused_optim._optimizers.rule import RuleOptimizer
from fused_optim.compat import apex, colossalai, deepspeed

ROOT = Path(__file__).parents[2]
ISAS = [name for name, supported in _C.built_isas().items() if supported]
INF, NAN = float("inf"), float("nan")


@dataclasses.dataclass
class Kind:
    """A row of the table. Tests choose their rows by these properties, and never by name."""

    name: str
    cls: type
    # Its float64 form, from `reference`.
    rule: object
    options: dict
    # The keys of a matrix's buffers.
    buffers: tuple
    _: dataclasses.KW_ONLY
    # The tests of arithmetic run on these rows. Each other row uses the kernels of one of them,
    # or is a further rule, and gets the tests of behaviour.
    stands_for_kernels: bool = True
    # An element's update depends on no other element.
    is_elementwise: bool = True
    # Every parameter has all the buffers, each in its own shape.
    has_plain_state: bool = True
    takes_complex: bool = True
    # It multiplies matrices in 16 bits, and needs a group of another kind for all other shapes.
    multiplies: bool = False
    # Some of its state is on the host even without the keyword `offload`.
    offloads: bool = False
    # What bfloat16 weights get by default: "master", "stochastic" or "nearest".
    rounding: str = "master"
    # Buffers that are always bfloat16, which the float64 form therefore leaves out.
    rough_buffers: tuple = ()
    # Buffers that are made from the result of the 16-bit iteration.
    iterated_buffers: tuple = ()

    @property
    def compiles(self):
        return issubclass(self.cls, RuleOptimizer)

    @property
    def is_shipped(self):
        return self.cls.__module__.startswith("fused_optim")

    @property
    def is_a_peers(self):
        return self.cls.__module__.startswith("fused_optim.compat")

    def __call__(self, params, **options):
        optimizer = self.cls(self.arrange(params), **{**self.options, **options})
        if hasattr(optimizer, "train"):
            optimizer.train()
        return optimizer

    def __str__(self):
        return self.name

    def arrange(self, params):
        """Where the class needs it, each group becomes its matrices and then its other tensors."""
        if not self.multiplies:
            return params
        arranged = []
        for group in as_groups(params):
            matrices, others = [], []
            for item in group["params"]:
                tensor = item[1] if isinstance(item, tuple) else item
                is_matrix = tensor.ndim in (2, 4) and not tensor.is_complex()
                (matrices if is_matrix else others).append(item)
            if matrices or not others:
                arranged.append({**group, "params": matrices})
            if others:
                arranged.append({**group, "params": others, "use_muon": False})
        return arranged

    def variant(self, name, cls, options=(), **changes):
        """The row of another class with the same rule."""
        changes = {"stands_for_kernels": False, **changes}
        options = {**self.options, **dict(options)}
        return dataclasses.replace(self, name=name, cls=cls, options=options, **changes)


def as_groups(params):
    params = list(params)
    return params if params and isinstance(params[0], dict) else [{"params": params}]


# float32 holds this decay exactly. Where it cancels a gradient, Adam would magnify a difference.
_BASE = {"lr": 0.05, "weight_decay": 0.125}
# With these betas, a sum that should be zero is, and has no sign.
_EXACT_BETAS = {"betas": (0.75, 0.875)}
_MOMENTS = ("exp_avg", "exp_avg_sq")
ADAMW = Kind("adamw", fused_optim.FusedAdamW, reference.adam, _BASE, _MOMENTS)
AMSGRAD = Kind(
    "amsgrad",
    fused_optim.FusedAdam,
    reference.adam,
    {**_BASE, "amsgrad": True, "betas": (0.8, 0.6), "decoupled_weight_decay": False},
    (*_MOMENTS, "max_exp_avg_sq"),
)
SGD = Kind("sgd", fused_optim.FusedSGD, reference.sgd, _BASE, ())
MOMENTUM = Kind(
    "momentum",
    fused_optim.FusedSGD,
    reference.sgd,
    {**_BASE, "momentum": 0.9, "dampening": 0.5},
    ("momentum_buffer",),
)
LAMB = Kind("lamb", fused_optim.FusedLAMB, reference.lamb, _BASE, _MOMENTS, is_elementwise=False)
LION = Kind("lion", fused_optim.FusedLion, reference.lion, {**_BASE, **_EXACT_BETAS}, ("exp_avg",))
ADAGRAD = Kind(
    "adagrad", fused_optim.FusedAdagrad, reference.adagrad, {**_BASE, "lr_decay": 0.5}, ("sum",)
)
_REDUCING = {"is_elementwise": False, "takes_complex": False}
ADAFACTOR = Kind(
    "adafactor",
    fused_optim.FusedAdafactor,
    reference.adafactor,
    {**_BASE, "eps": (2**-23, 1e-3)},
    ("row_var", "col_var"),
    **_REDUCING,
    has_plain_state=False,
    rounding="stochastic",
)
UNSCALED_ADAFACTOR = ADAFACTOR.variant(
    "unscaled-adafactor",
    fused_optim.FusedAdafactor,
    {"eps": (1e-30, 1e-3), "scale_parameter": False, "relative_step": False},
    stands_for_kernels=True,
)
# Under this gain, the AdamW groups share Muon's learning rate. This iteration converges, whereas
# the usual one can magnify a rounding error of 16 bits to a third of a small matrix's update.
MUON = Kind(
    "muon",
    fused_optim.FusedMuon,
    reference.muon,
    {**_BASE, "adjust_lr_fn": "match_rms_adamw", "ns_coefficients": (1.875, -1.25, 0.375)},
    ("momentum_buffer",),
    is_elementwise=False,
    has_plain_state=False,
    multiplies=True,
)
# Above a rate of 1e-3, the AdamW groups of a rule would get another rate than its matrices.
_MATRIX_RULE = {**_BASE, "lr": 2**-10, "ns_coefficients": MUON.options["ns_coefficients"]}
RULE = ADAMW.variant("rule", rules.AdamW, stands_for_kernels=True)
_PEERS = {"rounding": "nearest"}
_PEERS_ON_HOST = {**_PEERS, "offloads": True}
TABLE = [
    *(ADAMW, AMSGRAD, SGD, MOMENTUM, LAMB, LION, ADAGRAD),
    *(ADAFACTOR, UNSCALED_ADAFACTOR, MUON, RULE),
    MUON.variant(
        "normuon",
        fused_optim.FusedMuon,
        {"beta2": 0.75},
        stands_for_kernels=True,
        buffers=("momentum_buffer", "variance_neuron"),
        iterated_buffers=("variance_neuron",),
    ),
    dataclasses.replace(
        MUON.variant("adamuon", extras.AdaMuon, rule=reference.adamuon),
        # With a small eps, the first update is the sign of values that have the iteration's error.
        options={**_MATRIX_RULE, "eps": 0.25},
        buffers=("momentum_buffer", "exp_avg_sq"),
        iterated_buffers=("exp_avg_sq",),
    ),
    dataclasses.replace(
        MUON.variant("hyperball", extras.Hyperball, rule=reference.hyperball),
        options=_MATRIX_RULE,
        buffers=("momentum_buffer", "radius"),
    ),
    ADAMW.variant(
        "cautiously-decayed",
        fused_optim.FusedAdamW,
        {**_EXACT_BETAS, "cautious_weight_decay": True},
        stands_for_kernels=True,
    ),
    ADAMW.variant("cpu-adam", fused_optim.CPUAdam, {"offload_compute": "cpu"}, offloads=True),
    ADAMW.variant("cpu-adamw", fused_optim.CPUAdamW, offloads=True),
    ADAMW.variant(
        "hybrid-adam",
        fused_optim.HybridAdam,
        {"gpu_state_bytes": 9000, "offload_compute": "gpu"},
        offloads=True,
    ),
    ADAMW.variant(
        "cautious", extras.CautiousAdamW, _EXACT_BETAS, rule=reference.cautious_adamw, **_REDUCING
    ),
    ADAMW.variant("stable", extras.StableAdamW, rule=reference.stable_adamw, **_REDUCING),
    ADAMW.variant(
        "ademamix",
        extras.AdEMAMix,
        {"betas": (0.9, 0.999, 0.95)},
        rule=reference.ademamix,
        buffers=(*_MOMENTS, "exp_avg_slow"),
    ),
    ADAMW.variant(
        "novograd", extras.NovoGrad, rule=reference.novograd, has_plain_state=False, **_REDUCING
    ),
    ADAMW.variant(
        "came",
        extras.CAME,
        rule=reference.came,
        has_plain_state=False,
        **_REDUCING,
        buffers=(
            "exp_avg",
            *(f"exp_avg_{kind}_{side}" for kind in ("sq", "res") for side in ("row", "col")),
        ),
    ),
    ADAMW.variant(
        "prodigy",
        extras.Prodigy,
        {"d0": 0.5},
        rule=reference.prodigy,
        buffers=(*_MOMENTS, "s", "p0"),
        **_REDUCING,
    ),
    ADAMW.variant(
        "schedule-free",
        extras.AdamWScheduleFree,
        rule=reference.schedule_free,
        buffers=("z", "exp_avg_sq"),
    ),
    ADAMW.variant(
        "prodigy-plus",
        extras.ProdigyPlusScheduleFree,
        {"d0": 0.5, "prodigy_steps": 1},
        rule=reference.prodigy_plus,
        buffers=("z", "exp_avg_sq_row", "exp_avg_sq_col"),
        rough_buffers=("s", "p0"),
        has_plain_state=False,
        rounding="stochastic",
        **_REDUCING,
    ),
    ADAMW.variant("apex-adam", apex.FusedAdam, **_PEERS),
    LAMB.variant("apex-lamb", apex.FusedLAMB, **_PEERS),
    MOMENTUM.variant("apex-sgd", apex.FusedSGD, **_PEERS),
    ADAMW.variant(
        "apex-adagrad", apex.FusedAdagrad, rule=reference.adagrad, buffers=("sum",), **_PEERS
    ),
    ADAMW.variant("colossalai-adam", colossalai.FusedAdam, **_PEERS),
    MOMENTUM.variant("colossalai-sgd", colossalai.FusedSGD, **_PEERS),
    ADAMW.variant("colossalai-cpu-adam", colossalai.CPUAdam, **_PEERS),
    ADAMW.variant("colossalai-hybrid-adam", colossalai.HybridAdam, **_PEERS),
    ADAMW.variant("deepspeed-adam", deepspeed.FusedAdam, **_PEERS),
    LION.variant("deepspeed-lion", deepspeed.FusedLion, **_PEERS),
    LAMB.variant(
        "deepspeed-lamb",
        deepspeed.FusedLamb,
        rule=reference.deepspeed_lamb,
        stands_for_kernels=True,
        **_PEERS,
    ),
    ADAMW.variant("deepspeed-cpu-adam", deepspeed.DeepSpeedCPUAdam, **_PEERS_ON_HOST),
    LION.variant("deepspeed-cpu-lion", deepspeed.DeepSpeedCPULion, **_PEERS_ON_HOST),
    ADAMW.variant(
        "deepspeed-cpu-adagrad",
        deepspeed.DeepSpeedCPUAdagrad,
        rule=reference.deepspeed_adagrad,
        buffers=("exp_avg_sq",),
        **_PEERS_ON_HOST,
    ),
]


def kinds(**properties):
    """The rows that have these properties."""
    chosen = [k for k in TABLE if all(getattr(k, key) == v for key, v in properties.items())]
    assert chosen, f"no row has {properties}"
    return chosen


def cases(rows):
    """The rows as pytest's parameters, each marked with what it needs."""
    mark = pytest.mark
    return [
        pytest.param(
            k, id=k.name, marks=[mark.compiler] * k.compiles + [mark.cublas] * k.multiplies
        )
        for k in rows
    ]


def each_kind(**properties):
    """Runs a test with each row that has these properties as its `kind`."""
    return pytest.mark.parametrize("kind", cases(kinds(**properties)))


every_class = each_kind()
every_kernel = each_kind(stands_for_kernels=True)
# For tests that span instruction sets or formats, each of which would compile a rule again.
every_built_kernel = each_kind(stands_for_kernels=True, compiles=False)
every_optimizer = pytest.mark.parametrize("make", cases(kinds(stands_for_kernels=True)))
# The rows of the fixture `kind`, which a test gets unless it chooses others.
KINDS = kinds(stands_for_kernels=True, has_plain_state=True, compiles=False, is_a_peers=False)
STATEFUL = [kind for kind in KINDS if kind.buffers]
ELEMENTWISE = [kind for kind in KINDS if kind.is_elementwise]


# A parameter dtype and precision options for each kernel with an encoding; then some for the
# kernel that takes the rest; then one for each route of offload.
_MASTER, _STOCHASTIC = {"master_weights": True}, {"stochastic_rounding": True, "seed": 2**63 + 5}
_PLAIN = {"master_weights": False}
MODES = {
    "int8": (torch.float32, {"state_dtype": torch.int8}),
    "bf16-state": (torch.float32, {"state_dtype": torch.bfloat16}),
    "all-bf16": (torch.bfloat16, {**_PLAIN, "state_dtype": torch.bfloat16}),
    "master": (torch.bfloat16, _MASTER),
    "master-bf16": (torch.bfloat16, {**_MASTER, "state_dtype": torch.bfloat16}),
    "master-int8": (torch.bfloat16, {**_MASTER, "state_dtype": torch.int8}),
    "stochastic-bf16": (torch.bfloat16, {**_STOCHASTIC, "state_dtype": torch.bfloat16}),
    "stochastic-int8": (torch.bfloat16, {**_STOCHASTIC, "state_dtype": torch.int8}),
    "master-int4": (torch.bfloat16, {**_MASTER, "state_dtype": torch.int4}),
    "stochastic-int4": (torch.bfloat16, {**_STOCHASTIC, "state_dtype": torch.int4}),
    "int4": (torch.float32, {"state_dtype": torch.int4}),
    "stochastic": (torch.bfloat16, _STOCHASTIC),
    "fp16-master-int8": (torch.float16, {**_MASTER, "state_dtype": torch.int8}),
    "offloaded-to-cpu": (torch.bfloat16, {**_MASTER, "offload": {"compute": "cpu"}}),
    "offloaded-to-gpu": (
        torch.bfloat16,
        {**_STOCHASTIC, "state_dtype": torch.int8, "offload": {"compute": "gpu"}},
    ),
}
# A parameter dtype and options for each way to keep weights beside float32 state.
WEIGHTS = {
    "fp32": (torch.float32, {}),
    "bf16": (torch.bfloat16, {}),
    "fp16": (torch.float16, {}),
    "plain-bf16": (torch.bfloat16, _PLAIN),
    "plain-fp16": (torch.float16, _PLAIN),
}
# How far converting a buffer to each state_dtype may move a value, relative to its size.
STATE_ERRORS = {torch.int8: 2**-3, torch.bfloat16: 2**-8, None: 0}


def assert_converted(actual, expected, state_dtype, is_at_random=False):
    """With 4 bits, the bound is on each buffer's norm and not on each value."""
    if state_dtype != torch.int4:
        factor = 2 if is_at_random else 1
        torch.testing.assert_close(
            actual, expected, rtol=factor * STATE_ERRORS[state_dtype], atol=0
        )
        return
    own, other = (dict(_pytree.tree_flatten_with_path(each)[0]) for each in (actual, expected))
    assert own.keys() == other.keys()
    for key, value in other.items():
        # Rounding without bias between 1 and 2 has a deviation of at most 8**-0.5 of the value.
        allowed = 0.36 if value.numel() >= 4096 else 0
        assert (own[key].cpu() - value.cpu()).norm() <= allowed * value.norm()


def random(shape, device="cpu", dtype=torch.float32):
    """Drawn on the CPU, so that a seed gives the same values on every device."""
    wide = torch.complex128 if dtype.is_complex else torch.float64
    return torch.randn(shape, dtype=wide).to(dtype).to(device)


def parameters(device="cpu", dtype=torch.float32, shapes=((5, 7), (1100,), ())):
    return [torch.nn.Parameter(random(shape, device, dtype)) for shape in shapes]


def clones(params, device=None):
    return [torch.nn.Parameter(p.detach().to(device or p.device, copy=True)) for p in params]


def holding(values, device, state_dtype):
    """An AdamW whose moments were loaded as `values` and their magnitudes."""
    optimizer = ADAMW([torch.zeros(values.shape, device=device)], state_dtype=state_dtype)
    entry = {"step": 1, "exp_avg": values, "exp_avg_sq": values.abs()}
    optimizer.load_state_dict({**optimizer.state_dict(), "state": {0: entry}})
    return optimizer


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def give_grads(params, scale=1.0):
    for param in params:
        param.grad = random(param.shape, param.device, param.dtype) * scale


def set_grad(param, grad):
    param.grad_dtype = None
    param.grad = grad


def step_together(*optimizers, steps=1):
    """Steps each on the same random gradients."""
    for _ in range(steps):
        give_grads(params_of(optimizers[0]))
        for optimizer in optimizers[1:]:
            for param, model in zip(params_of(optimizer), params_of(optimizers[0]), strict=True):
                param.grad = model.grad.to(param, copy=True)
        for optimizer in optimizers:
            optimizer.step()


def in_mode(kind, mode, device="cpu", shapes=((65, 67), (5, 7)), **options):
    """An optimizer over new parameters, the first large enough for 8-bit state."""
    dtype, precision = MODES[mode]
    return kind(parameters(device, dtype, shapes), **precision, **options)


def twin_of(optimizer, kind, mode, device=None, **options):
    return kind(clones(params_of(optimizer), device), **MODES[mode][1], **options)


@contextlib.contextmanager
def no_waiting():
    """Inside the block, torch raises if the host waits for the GPU."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            torch.cuda.set_sync_debug_mode("error")
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def through_a_file(state_dict, map_location=None):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, map_location=map_location, weights_only=True)


def snapshot(optimizer):
    """A copy of its weights and state."""
    params = params_of(optimizer)
    state = [dict(optimizer.state.get(param, {})) for param in params]
    return {"weights": [p.detach().clone() for p in params], "state": copy.deepcopy(state)}


def assert_same(actual, expected):
    """Equal to the last bit, wherever they are. Takes optimizers too."""
    actual, expected = (
        snapshot(x) if isinstance(x, torch.optim.Optimizer) else x for x in (actual, expected)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def exact(tensor):
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().clone()


def assert_rounds_to(actual, expected, scale, ulps=0.5, slack=0.0):
    """Within the arithmetic's error on values as large as `scale`, and one rounding for storage."""
    number = torch.finfo(actual.dtype)
    arithmetic = 1e-14 if number.bits == 64 else 1e-6
    atol = arithmetic * scale + number.smallest_normal * number.eps + slack
    actual, rtol = exact(actual), number.eps * ulps
    assert actual.shape == expected.shape
    if not torch.allclose(actual, expected, rtol, atol):  # far quicker, but it explains nothing
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol)


def largest(*tensors):
    return max((float(tensor.abs().max()) for tensor in tensors if tensor.numel()), default=0.0)


# How far an element of Muon's 16-bit iteration may be off, relative to the largest element.
ITERATION_ERROR = 0.05
_MASTER_KEYS = {torch.bfloat16: "master_low16v1", torch.float16: "master_fp32v1"}


class Trial:
    """An optimizer beside the reference. Each step compares every weight, master and buffer."""

    def __init__(self, kind, params, **options):
        self.kind = kind
        self.options = {**reference.DEFAULTS[kind.rule], **kind.options, **options}
        self.groups = [{**self.options, **group} for group in kind.arrange(as_groups(params))]
        self.optimizer = kind([dict(group) for group in as_groups(params)], **options)
        self.params = params_of(self.optimizer)
        self.state = defaultdict(dict)
        self.peaks = defaultdict(float)

    def add_group(self, params, **options):
        for group in self.kind.arrange([{"params": params, **options}]):
            self.groups.append({**self.options, **group})
            self.params += group["params"]
            self.optimizer.add_param_group(group)

    def set_option(self, key, value):
        for group in (*self.groups, *self.optimizer.param_groups):
            group[key] = value

    def run(self, steps=3):
        for _ in range(steps):
            give_grads(self.params)
            self.check_step()

    def check_step(self, step=None, loss_scale=1.0):
        grads = {param: exact(param.grad) for param in self.params if param.grad is not None}
        # Only a float64 parameter reads its gradient in more than float32.
        read = {
            p: g if torch.finfo(p.dtype).bits == 64 else g.float().double()
            for p, g in grads.items()
        }
        unscaled = [grad / loss_scale for grad in read.values()]
        factor = reference.clip_factor(unscaled, self.options.get("max_grad_norm")) / loss_scale
        groups = {param: group for group in self.groups for param in group["params"]}
        before = {param: exact(self._weights(param, group)) for param, group in groups.items()}
        items = [(before[p], factor * grad, self.state[p], groups[p]) for p, grad in read.items()]
        after = before | dict(
            zip(read, reference.steps(self.kind.rule, items, self.groups), strict=True)
        )

        (step or self.optimizer.step)()
        assert self.optimizer.state.keys() == self.state.keys()
        for param, group in groups.items():
            self._check_weights(param, group, before[param], after[param])
        for param, grad in grads.items():
            assert torch.equal(exact(param.grad), grad)
            self._check_state(param, groups[param], factor * largest(grad))

    def _rounding(self, param, group):
        """What the manual promises this parameter: "master", "stochastic" or "nearest"."""
        if param.dtype not in _MASTER_KEYS:
            return "nearest"
        if group.get("stochastic_rounding"):
            return "stochastic"
        if group.get("master_weights") is not None:
            return "master" if group["master_weights"] else "nearest"
        if self.kind.rounding == "stochastic" and param.dtype == torch.float16:
            return "master"
        return self.kind.rounding

    def _weights(self, param, group):
        """The master if there is one, once the parameter is found to be its nearest neighbour."""
        if self._rounding(param, group) != "master":
            return param
        master = self.optimizer.master_weight(param)
        assert master.dtype == torch.float32
        distances = [
            (exact(each) - exact(master)).abs() for each in (param, master.to(param.dtype))
        ]
        assert torch.equal(*distances)  # a tie may go either way
        return master

    def _check_weights(self, param, group, before, after):
        ulps = 1 if self._rounding(param, group) == "stochastic" else 0.5
        slack = 0.0
        if self.kind.multiplies and group["use_muon"] and param.grad is not None:
            decayed = before * (1 - float(group["lr"]) * group["weight_decay"])
            slack = ITERATION_ERROR * largest(after - decayed)
        assert_rounds_to(self._weights(param, group), after, largest(before, after), ulps, slack)

    def _check_state(self, param, group, grad_size):
        actual, expected = self.optimizer.state[param], self.state[param]
        for_rounding = {
            "master": {_MASTER_KEYS.get(param.dtype)},
            "stochastic": {"random_id_philoxv1"},
            "nearest": set(),
        }
        suffix = "" if param.dtype == torch.float64 else "_bf16v1"
        rough = {name + suffix for name in self.kind.rough_buffers}
        assert actual.keys() == expected.keys() | rough | for_rounding[self._rounding(param, group)]
        count = actual["step"]
        assert (count.dtype, count.shape, count.item()) == (torch.float32, (), expected["step"])
        for key in expected.keys() - {"step"}:
            assert actual[key].dtype == torch.promote_types(param.dtype, torch.float32)
            # A signed sum can cancel, so its error goes by the largest of what went into it. So
            # does that of the squares, where the decay cancels the gradient.
            term = grad_size
            if key.endswith("sq") and "betas" in group:
                term = (1 - float(group["betas"][1])) * grad_size**2
            elif key.endswith(("sq", "sum", "var", "variance")):
                term = grad_size**2
            self.peaks[param, key] = max(self.peaks[param, key], largest(expected[key]), term)
            is_iterated = key in self.kind.iterated_buffers and group["use_muon"]
            slack = 2 * ITERATION_ERROR * largest(expected[key]) * is_iterated  # of squares
            assert_rounds_to(actual[key], expected[key], self.peaks[param, key], slack=slack)


def python(*arguments, check=True, **environment):
    """Runs a fresh interpreter."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def leave():
    """Ends a rank at once. While Python shuts down, a thread of gloo's now and then aborts it."""
    torch.distributed.barrier()
    sys.stdout.flush()
    os._exit(0)


def torchrun(ranks, script, *arguments, **environment):
    """Starts that many ranks on the loopback interface."""
    launch = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return python(*launch, *rendezvous, script, *arguments, **loopback, **environment)
