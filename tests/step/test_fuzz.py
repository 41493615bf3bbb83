"""Malformed input gives an exception and changes nothing, or else is taken whole."""

import copy
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fused_optim import _C, clip_grad_norm_, ops
from harness import (
    ADAMW,
    INF,
    NAN,
    assert_same,
    every_kernel,
    in_mode,
    params_of,
    snapshot,
    step_together,
)

pytestmark = pytest.mark.soak


# Anything else, such as an AttributeError or a KeyError, is a fault that escaped from our own code.
CLEAR_ERRORS = (TypeError, ValueError, RuntimeError)


def freed():
    tensor = torch.ones(65, 67)
    tensor.untyped_storage().resize_(0)
    return tensor


DTYPES = [torch.float32, torch.bfloat16, torch.float64, torch.complex64, torch.float8_e5m2]
DTYPES += [torch.uint8, torch.int16, torch.int32, torch.int64, torch.bool]
SHAPES = [(), (0,), (1,), (2,), (137,), (5, 7), (7, 5), (65, 67), (65 * 67,), (1, 65, 67)]
TENSORS = st.one_of(
    st.builds(lambda s, d: torch.ones(s).to(d), st.sampled_from(SHAPES), st.sampled_from(DTYPES)),
    st.sampled_from(
        [
            freed,
            lambda: torch.ones(65, 67, device="meta"),
            lambda: torch.ones(65, 67).to_sparse(),
            lambda: torch.ones(1).expand(65, 67),
            lambda: torch.ones(67, 65).T,
            lambda: torch.ones(65, 67, requires_grad=True),
            lambda: torch.tensor(NAN),
        ]
    ).map(lambda make: make()),
)
PLAIN = st.sampled_from([None, True, -1, 0, 7, 2**70, 0.5, NAN, INF, "", "int8", b"x", 1j])
JUNK = st.recursive(
    PLAIN | TENSORS,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.dictionaries(st.sampled_from([0, 1, "step", "exp_avg", "params"]), inner, max_size=2),
    ),
    max_leaves=3,
)
KEYS = st.sampled_from([0, 5, "step", "exp_avg", "master_param", "exp_avg_q8v1", "seed", "amsgrad"])


def places_in(value):
    """Every (container, key), however deep."""
    keys = (
        list(value)
        if isinstance(value, dict)
        else range(len(value))
        if isinstance(value, list)
        else []
    )
    return [place for key in keys for place in [(value, key), *places_in(value[key])]]


@every_kernel
def test_load_state_dict(kind, device, length):
    @settings(max_examples=length(200, 4000))
    @given(st.sampled_from(["master-int8", "master-int4", "stochastic"]), st.data())
    def check(mode, data):
        step_together(source := in_mode(kind, mode, device), steps=2)
        step_together(optimizer := in_mode(kind, mode, device))
        saved = copy.deepcopy(source.state_dict())
        for _ in range(data.draw(st.integers(1, 2))):
            places = places_in(saved)
            container, key = places[data.draw(st.integers(0, len(places) - 1))]
            if data.draw(st.integers(0, 4)) == 4:
                del container[key]
            elif isinstance(container, dict) and data.draw(st.integers(0, 3)) == 3:
                container[data.draw(KEYS)] = data.draw(JUNK)
            else:
                container[key] = data.draw(JUNK)

        before, groups = snapshot(optimizer), str(optimizer.state_dict()["param_groups"])
        try:
            optimizer.load_state_dict(saved)
        except CLEAR_ERRORS:
            assert_same(optimizer, before)
            assert str(optimizer.state_dict()["param_groups"]) == groups
        step_together(optimizer)  # what was accepted can be stepped

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's own, about the odd tensors
        check()


@pytest.mark.parametrize("junk", [(None, None), NAN, torch.ones(2)], ids=str)
def test_junk_under_a_key_that_is_no_parameters_takes_no_random_id(device, junk):
    step_together(optimizer := in_mode(ADAMW, "stochastic", device))
    saved = optimizer.state_dict()
    optimizer.load_state_dict({**saved, "state": {"stray": {_C.RANDOM_ID.key: junk}}})
    step_together(optimizer)
    assert optimizer.state[params_of(optimizer)[0]][_C.RANDOM_ID.key] == 0


OPS = {
    "l2norm": lambda tensors, a, b: ops.l2norm(tensors, per_tensor=a),
    "scale": lambda tensors, a, b: ops.scale_(tensors, a),
    "scale-out": lambda tensors, a, b: ops.scale_([torch.ones(3), b], a, out=tensors),
    "noise": lambda tensors, a, b: ops.add_noise_(tensors, a, seed=b),
    "clip": lambda tensors, a, b: clip_grad_norm_(tensors, a, b),
}


@pytest.mark.parametrize("name", OPS)
def test_ops(name, device, length):
    @settings(max_examples=length(150, 5000))
    @given(JUNK, st.just(0.5) | JUNK, st.just(2) | JUNK)
    def check(extra, a, b):
        good = torch.full((3,), 7.0, device=device)
        good.grad = good.clone()
        try:
            OPS[name]([good, extra], a, b)
        except CLEAR_ERRORS:
            assert good.eq(7).all()
            assert good.grad.eq(7).all()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        check()
