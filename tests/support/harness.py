"""The table of optimizers that the tests run over, and what they share."""

import copy
import dataclasses
import io
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import torch

import reference
from fused_optim import _C, FusedAdagrad, FusedAdam, FusedAdamW, FusedLAMB, FusedLion, FusedSGD

ROOT = Path(__file__).parents[2]
ISAS = [name for name, supported in _C.built_isas().items() if supported]
INF, NAN = float("inf"), float("nan")


@dataclasses.dataclass
class Kind:
    name: str
    cls: type
    rule: object
    options: dict
    buffers: tuple

    def __call__(self, params, **options):
        return self.cls(params, **{**self.options, **options})

    def __str__(self):
        return self.name


# float32 holds this decay exactly. Where it cancels a gradient, Adam would magnify a difference.
_BASE = {"lr": 0.05, "weight_decay": 0.125}
_MOMENTS = ("exp_avg", "exp_avg_sq")
ADAMW = Kind("adamw", FusedAdamW, reference.adam, _BASE, _MOMENTS)
AMSGRAD = Kind(
    "amsgrad",
    FusedAdam,
    reference.adam,
    {**_BASE, "amsgrad": True, "betas": (0.8, 0.6), "decoupled_weight_decay": False},
    (*_MOMENTS, "max_exp_avg_sq"),
)
SGD = Kind("sgd", FusedSGD, reference.sgd, _BASE, ())
MOMENTUM = Kind(
    "momentum",
    FusedSGD,
    reference.sgd,
    {**_BASE, "momentum": 0.9, "dampening": 0.5},
    ("momentum_buffer",),
)
LAMB = Kind("lamb", FusedLAMB, reference.lamb, _BASE, _MOMENTS)
# With these betas, a sum that should be zero is, and has no sign.
LION = Kind("lion", FusedLion, reference.lion, {**_BASE, "betas": (0.75, 0.875)}, ("exp_avg",))
ADAGRAD = Kind("adagrad", FusedAdagrad, reference.adagrad, {**_BASE, "lr_decay": 0.5}, ("sum",))
KINDS = [ADAMW, AMSGRAD, SGD, MOMENTUM, LAMB, LION, ADAGRAD]
STATEFUL = [kind for kind in KINDS if kind.buffers]
ELEMENTWISE = [kind for kind in KINDS if kind is not LAMB]


# A parameter dtype and precision options for each kernel with an encoding; then some for the
# kernel that takes the rest; then one for each route of offload.
_MASTER, _STOCHASTIC = {"master_weights": True}, {"stochastic_rounding": True, "seed": 2**63 + 5}
MODES = {
    "int8": (torch.float32, {"state_dtype": torch.int8}),
    "all-bf16": (torch.bfloat16, {"state_dtype": torch.bfloat16}),
    "master": (torch.bfloat16, _MASTER),
    "master-bf16": (torch.bfloat16, {**_MASTER, "state_dtype": torch.bfloat16}),
    "master-int8": (torch.bfloat16, {**_MASTER, "state_dtype": torch.int8}),
    "stochastic-bf16": (torch.bfloat16, {**_STOCHASTIC, "state_dtype": torch.bfloat16}),
    "stochastic-int8": (torch.bfloat16, {**_STOCHASTIC, "state_dtype": torch.int8}),
    "stochastic": (torch.bfloat16, _STOCHASTIC),
    "fp16-master-int8": (torch.float16, {**_MASTER, "state_dtype": torch.int8}),
    "offloaded-to-cpu": (torch.bfloat16, {**_MASTER, "offload": {"compute": "cpu"}}),
    "offloaded-to-gpu": (
        torch.bfloat16,
        {**_STOCHASTIC, "state_dtype": torch.int8, "offload": {"compute": "gpu"}},
    ),
}
# How far converting a buffer to each state_dtype may move a value, relative to its size.
STATE_ERRORS = {torch.int8: 2**-3, torch.bfloat16: 2**-8, None: 0}


def random(shape, device="cpu", dtype=torch.float32):
    """Drawn on the CPU, so that a seed gives the same values on every device."""
    wide = torch.complex128 if dtype.is_complex else torch.float64
    return torch.randn(shape, dtype=wide).to(dtype).to(device)


def parameters(device="cpu", dtype=torch.float32, shapes=((5, 7), (1100,), ())):
    return [torch.nn.Parameter(random(shape, device, dtype)) for shape in shapes]


def clones(params, device=None):
    return [torch.nn.Parameter(p.detach().to(device or p.device, copy=True)) for p in params]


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


def assert_rounds_to(actual, expected, scale):
    """Within the arithmetic's error on values as large as `scale`, and one rounding for storage."""
    number = torch.finfo(actual.dtype)
    arithmetic = 1e-14 if number.bits == 64 else 1e-6
    atol = arithmetic * scale + number.smallest_normal * number.eps
    torch.testing.assert_close(exact(actual), expected, rtol=number.eps / 2, atol=atol)


def largest(*tensors):
    return max((float(tensor.abs().max()) for tensor in tensors if tensor.numel()), default=0.0)


class Trial:
    """An optimizer beside the reference. Each step compares every weight and all the state."""

    def __init__(self, kind, params, **options):
        groups = params if params and isinstance(params[0], dict) else [{"params": params}]
        self.kind = kind
        self.options = {**reference.DEFAULTS[kind.rule], **kind.options, **options}
        self.groups = [{**self.options, **group} for group in groups]
        self.optimizer = kind([dict(group) for group in groups], **options)
        self.params = params_of(self.optimizer)
        self.state = defaultdict(dict)
        self.peaks = defaultdict(float)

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
        before = {param: exact(param) for param in self.params}
        after = dict(before)
        for group in self.groups:
            for param in (param for param in group["params"] if param in grads):
                grad, state = factor * read[param], self.state[param]
                after[param] = reference.step(self.kind.rule, before[param], grad, state, group)

        (step or self.optimizer.step)()
        assert self.optimizer.state.keys() == self.state.keys()
        for param in self.params:
            assert_rounds_to(param, after[param], largest(before[param], after[param]))
        for param, grad in grads.items():
            assert torch.equal(exact(param.grad), grad)
            self._check_state(param, factor * largest(grad))

    def _check_state(self, param, grad_size):
        actual, expected = self.optimizer.state[param], self.state[param]
        assert actual.keys() == expected.keys()
        assert_same(actual["step"], torch.tensor(float(expected["step"])))
        for key in expected.keys() - {"step"}:
            assert actual[key].dtype == torch.promote_types(param.dtype, torch.float32)
            # A sum can cancel, so its error goes by the largest of what went into it.
            term = grad_size
            if key.endswith("sq"):
                term = (1 - float(self.options["betas"][1])) * grad_size**2
            elif key == "sum":
                term = grad_size**2
            self.peaks[param, key] = max(self.peaks[param, key], largest(expected[key]), term)
            assert_rounds_to(actual[key], expected[key], self.peaks[param, key])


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
