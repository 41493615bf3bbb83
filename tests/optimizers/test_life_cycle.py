"""Whatever can happen to an optimizer, in any order, beside the float64 reference."""

import copy

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import reference
from harness import (
    INF,
    LAMB,
    MOMENTUM,
    TABLE,
    Trial,
    assert_same,
    cases,
    give_grads,
    random,
    snapshot,
    through_a_file,
)

pytestmark = pytest.mark.soak

OFFLOADED = [
    kind.variant(f"offloaded-{kind}", kind.cls, {"offload": offload}, stands_for_kernels=True)
    for kind, offload in (
        (LAMB, {"compute": "gpu"}),
        (MOMENTUM, {"compute": "cpu", "gpu_state_bytes": 9000}),
    )
]
SHAPES = st.sampled_from([(5, 7), (), (0,), (3,), (1031,), (2, 9000)])
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


class LifeCycle(RuleBasedStateMachine):
    def __init__(self, kind, device):
        super().__init__()
        self.kind, self.device = kind, device

    def make(self, data):
        # A rule is compiled again for each dtype.
        dtypes = DTYPES[:2] if self.kind.compiles and not self.kind.stands_for_kernels else DTYPES
        tensors = st.lists(st.tuples(SHAPES, st.sampled_from(dtypes)), min_size=1, max_size=3)
        return [random(shape, self.device, dtype) for shape, dtype in data.draw(tensors)]

    @initialize(
        data=st.data(),
        seed=st.integers(0, 99),
        limit=st.sampled_from([None, 2.0]),
        is_plain=st.booleans(),
    )
    def start(self, data, seed, limit, is_plain):
        torch.manual_seed(seed)
        self.options = {"max_grad_norm": limit, "skip_nonfinite": True}
        if is_plain and self.kind.stands_for_kernels:
            self.options["master_weights"] = False
        if isinstance(reference.DEFAULTS[self.kind.rule].get("eps"), float):
            self.options["eps"] = 0.01  # or Adam magnifies the rounding of a sum that cancels
        self.trial = Trial(self.kind, self.make(data), **self.options)

    @rule(data=st.data())
    def step(self, data):
        give_grads(self.trial.params)
        for param in self.trial.params:
            if data.draw(st.integers(0, 3)) == 3:
                param.grad = None
        self.trial.check_step()

    @rule()
    def overflow(self):
        optimizer = self.trial.optimizer
        started = [p for p in optimizer.state if p.numel()]
        optimizer.zero_grad()
        give_grads(started)
        if started:
            started[-1].grad.view(-1)[-1] = INF
            before = snapshot(optimizer)
            optimizer.step()
            assert optimizer.step_skipped
            assert_same(optimizer, before)

    @rule(data=st.data(), lr=st.sampled_from([0.0, 0.03125]))
    def add_group(self, data, lr):
        self.trial.add_group(self.make(data), lr=lr)

    @rule(to_host=st.booleans())
    def move_state(self, to_host):
        for entry in self.trial.optimizer.state.values():
            device = "cpu" if to_host else self.device
            entry.update({key: value.to(device, copy=True) for key, value in entry.items()})

    @rule(data=st.data(), in_place=st.booleans())
    def overwrite_weights(self, data, in_place):
        param = self.trial.params[data.draw(st.integers(0, len(self.trial.params) - 1))]
        values = random(param.shape, self.device, param.dtype)
        param.data = param.data.copy_(values) if in_place else values

    @rule(through=st.sampled_from([through_a_file, copy.deepcopy]), anew=st.booleans())
    def save_and_load(self, through, anew):
        before, saved = snapshot(old := self.trial.optimizer), through(old.state_dict())
        if anew:
            groups = [{"params": group["params"]} for group in old.param_groups]
            self.trial.optimizer = self.kind(groups, **self.options)
        self.trial.optimizer.load_state_dict(saved)
        assert_same(self.trial.optimizer, before)


@pytest.mark.parametrize("kind", cases(TABLE + OFFLOADED))
def test_any_history_matches_the_reference(kind, offloading, length):
    run_state_machine_as_test(
        lambda: LifeCycle(kind, offloading),
        settings=settings(max_examples=length(8, 100), stateful_step_count=length(20, 40)),
    )
