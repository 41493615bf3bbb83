"""After any history, a run that was saved, loaded and refused steps equals one that was not.

The two runs share every format and option, so they must agree to the last bit.
"""

import copy
import dataclasses
import functools
import pickle

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from fused_optim import CPUAdamW, FusedMuon, HybridAdam
from fused_optim.compat import apex, colossalai, deepspeed
from harness import KINDS, LAMB, MODES, assert_same, params_of, random, snapshot, through_a_file

pytestmark = [pytest.mark.soak, pytest.mark.cublas]

MAKERS = {
    **{kind.name: kind for kind in KINDS},
    "muon": FusedMuon,
    "offloaded-muon": functools.partial(FusedMuon, offload={"compute": "cpu"}),
    "offloaded-lamb": functools.partial(
        LAMB, offload={"compute": "gpu", "gpu_state_bytes": 30_000}
    ),
    "host": functools.partial(CPUAdamW, offload_compute="cpu"),
    "hybrid": functools.partial(HybridAdam, offload_compute="gpu", gpu_state_bytes=30_000),
    "apex-adam": apex.FusedAdam,
    "apex-capturable": functools.partial(apex.FusedAdam, capturable=True),
    "apex-lamb": apex.FusedLAMB,
    "apex-sgd": functools.partial(apex.FusedSGD, momentum=0.5),
    "colossalai-adam": colossalai.FusedAdam,
    "colossalai-hybrid": colossalai.HybridAdam,
    "deepspeed-adam": deepspeed.FusedAdam,
    "deepspeed-host": deepspeed.DeepSpeedCPUAdam,
    "deepspeed-lamb": deepspeed.FusedLamb,
}
# Two groups. The first parameter of each is large enough for 8-bit state.
SHAPES = [[(65, 64), (3, 5)], [(64, 66), (1, 2)]]
PARAM, GROUP = st.integers(0, 3), st.integers(0, 1)


@dataclasses.dataclass(eq=False)
class Histories(RuleBasedStateMachine):
    """Both optimizers get each edit. Only `disturbed` is saved, loaded, and refused steps."""

    make: object
    device: str

    def __post_init__(self):
        super().__init__()

    def new(self, weights):
        groups = [{"params": [each.detach().clone() for each in group]} for group in weights]
        return self.make(groups, lr=0.05, **{"master_weights": False, **self.options})

    @property
    def both(self):
        return self.unbroken, self.disturbed

    @initialize(
        mode=st.sampled_from([name for name in MODES if "offload" not in name]),
        seed=st.integers(0, 99),
    )
    def start(self, mode, seed):
        torch.manual_seed(seed)
        dtype, self.options = MODES[mode]
        weights = [[random(shape, self.device, dtype) for shape in group] for group in SHAPES]
        self.unbroken, self.disturbed = self.new(weights), self.new(weights)
        self.frozen, self.rewritten, self.counts = set(), set(), [0, 0]

    def give_grads(self):
        for index, pair in enumerate(zip(*map(params_of, self.both), strict=True)):
            grad = random(pair[0].shape, self.device, pair[0].dtype)
            for param in pair:
                param.grad = None if index in self.frozen else grad.clone()

    def settled(self, optimizer):
        """Buffers written by hand get their format at a load, or else at their parameter's step."""
        seen = snapshot(optimizer)
        for index in self.frozen & self.rewritten:
            seen["state"][index] = optimizer.torch_state_dict()["state"].get(index)
        return seen

    @rule(count=st.integers(1, 3))
    def step(self, count):
        for _ in range(count):
            self.give_grads()
            for optimizer in self.both:
                optimizer.step()
        assert_same(*map(self.settled, self.both))
        for pair in zip(*map(params_of, self.both), strict=True):
            assert_same(*(each.master_weight(p) for each, p in zip(self.both, pair, strict=True)))
        counts = [[int(g.get("step", -1)) for g in each.param_groups] for each in self.both]
        assert counts[0] == counts[1]
        self.counts, self.rewritten = counts[0], self.rewritten & self.frozen

    @rule(frozen=st.sampled_from([(), (0,), (1, 2), (0, 1), (2, 3), (0, 1, 2, 3)]))
    def freeze_for_a_step_or_more(self, frozen):
        self.frozen = set(frozen)
        self.step(1)

    @rule()
    def refuse_a_step(self):
        self.give_grads()
        last = params_of(self.disturbed)[-1]
        last.grad = torch.ones_like(last)
        last.grad.untyped_storage().resize_(0)
        weights = snapshot(self.disturbed)["weights"]
        with pytest.raises(RuntimeError, match="freed"):
            self.disturbed.step()
        assert_same(snapshot(self.disturbed)["weights"], weights)

    @rule(index=PARAM)
    def restart_the_buffers(self, index):
        self.rewritten.add(index)
        for optimizer in self.both:
            param = params_of(optimizer)[index]
            exported = optimizer.torch_state_dict()["state"].get(index, {})
            zeros = {key: torch.zeros_like(param) for key in exported.keys() - {"step"}}
            if zeros:
                optimizer.state[param].update(zeros)
                assert not any(optimizer.torch_state_dict()["state"][index][k].any() for k in zeros)

    @rule(index=PARAM)
    def forget_a_parameter(self, index):
        for optimizer in self.both:
            optimizer.state.pop(params_of(optimizer)[index], None)

    @rule(at=GROUP, count=st.integers(0, 4))
    def write_the_groups_count(self, at, count):
        if count + 50 == self.counts[at]:  # the value that the last step left is no edit
            return
        for optimizer in self.both:
            if "step" in optimizer.param_groups[at]:
                optimizer.param_groups[at]["step"] = count + 50

    @rule(at=GROUP)
    def turn_masters_off_or_on(self, at):
        if not self.options.get("master_weights"):
            return
        for optimizer in self.both:
            group = optimizer.param_groups[at]
            group["master_weights"] = not group["master_weights"]
            for param in () if group["master_weights"] else group["params"]:
                assert_same(optimizer.master_weight(param), param.float())
        self.freeze_for_a_step_or_more(())  # a master goes at its parameter's next step, or a load

    @rule(way=st.sampled_from(["file", "same optimizer", "pickle", "deepcopy"]))
    def save_and_load(self, way):
        old = self.disturbed
        old.zero_grad(set_to_none=True)
        if way in ("pickle", "deepcopy"):
            self.disturbed = (
                pickle.loads(pickle.dumps(old)) if way == "pickle" else copy.deepcopy(old)
            )
            return
        if way == "file":
            self.disturbed = self.new([group["params"] for group in old.param_groups])
            for group, model in zip(self.disturbed.param_groups, old.param_groups, strict=True):
                group.update({key: model[key] for key in model.keys() & {"master_weights"}})
        self.disturbed.load_state_dict(through_a_file(old.state_dict()))

    def teardown(self):
        """Every history ends by resuming, which few short ones would do at the right time."""
        if hasattr(self, "frozen"):
            self.freeze_for_a_step_or_more(())
            self.save_and_load("file")
            self.step(1)


@pytest.mark.parametrize("name", MAKERS)
def test_a_disturbed_run_equals_the_unbroken_one(name, offloading, length):
    run_state_machine_as_test(
        lambda: Histories(MAKERS[name], offloading),
        settings=settings(max_examples=length(15, 200), stateful_step_count=length(12, 30)),
    )
