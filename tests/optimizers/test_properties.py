"""Seeded random mixes of shapes, layouts, dtypes and options against the reference."""

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import reference
from harness import Trial, each_kind, random, set_grad
from layouts import LAYOUTS

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64])
LAYOUT = st.sampled_from(list(LAYOUTS))
SHAPES = st.tuples(st.integers(0, 3), st.integers(1, 9), st.integers(1, 2), st.integers(1, 700))
TENSORS = st.lists(st.tuples(SHAPES, DTYPES, DTYPES, LAYOUT, LAYOUT), min_size=1, max_size=4)

COMMON = {
    "lr": st.floats(0, 0.125, width=16),
    "weight_decay": st.floats(0, 0.5, width=16),
    "max_grad_norm": st.sampled_from([None, 0.5, 1e4]),
    "master_weights": st.sampled_from([None, False]),
}
MOMENTS = {
    "betas": st.tuples(st.floats(0, 0.9375, width=16), st.floats(0.5, 0.9999)),
    # Where the decay cancels the gradient, a smaller eps would magnify float32's rounding.
    "eps": st.sampled_from([1e-2, 1e-1]),
    "decoupled_weight_decay": st.booleans(),
    "bias_correction": st.booleans(),
}
OPTIONS = {
    reference.adam: {**MOMENTS, "amsgrad": st.booleans(), "maximize": st.booleans()},
    reference.lamb: {**MOMENTS, "grad_averaging": st.booleans(), "use_nvlamb": st.booleans()},
    reference.lion: {"maximize": st.booleans()},
    reference.adagrad: {
        "lr_decay": st.floats(0, 1, width=16),
        "initial_accumulator_value": st.sampled_from([0, 0.5]),
        "eps": MOMENTS["eps"],
        "maximize": st.booleans(),
    },
    reference.adafactor: {
        "beta2_decay": st.floats(-1, 0, width=16),
        "d": st.floats(1, 2, width=16),
        "maximize": st.booleans(),
    },
    reference.muon: {
        "momentum": st.floats(0, 0.9375, width=16),
        "nesterov": st.booleans(),
        "maximize": st.booleans(),
    },
    reference.sgd: {
        "momentum": st.floats(0, 1, width=16),
        "dampening": st.floats(0, 1, width=16),
        "wd_after_momentum": st.booleans(),
        "maximize": st.booleans(),
    },
}


@each_kind(stands_for_kernels=True, compiles=False, is_a_peers=False)
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(tensors=TENSORS, seed=st.integers(0, 1000), data=st.data())
def test_any_step_matches_the_reference(kind, backend, tensors, seed, data):
    torch.manual_seed(seed)
    options = data.draw(st.fixed_dictionaries({**COMMON, **OPTIONS.get(kind.rule, {})}))
    if kind.options.get("cautious_weight_decay"):
        options["decoupled_weight_decay"] = True
    params = [LAYOUTS[layout](random(shape, backend, own)) for shape, own, _, layout, _ in tensors]
    trial = Trial(kind, params, **options)
    for _ in range(3):
        for param, (shape, _, dtype, _, layout) in zip(params, tensors, strict=True):
            grad = LAYOUTS[layout](random(shape, backend, dtype))
            set_grad(param, grad if data.draw(st.integers(0, 4)) < 4 else None)
        trial.check_step()
