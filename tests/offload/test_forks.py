"""A forked child neither changes its parent's state in files, nor reads it while it changes."""

import copy
import io
import os
import pickle
import signal
import traceback

import pytest
import torch

from fused_optim import Offload
from harness import ADAMW, assert_same, parameters, params_of, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def status_of_a_child(work):
    """0 if `work` returns, 1 if it raises, and minus the signal if one ends the child."""
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGSEGV, signal.SIG_DFL)  # pytest's handler would print a report
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.fixture
def optimizer(tmp_path):
    """Its state and its gradients are in files."""
    offload = Offload(gradients=True, state_dir=tmp_path)
    made = ADAMW(params := parameters(), offload=offload, ema_decay=0.5)
    sum(param.square().sum() for param in params).backward()
    made.step()
    return made


def first(optimizer):
    return params_of(optimizer)[0]


def everything(optimizer):
    return snapshot(optimizer), [param.grad.clone() for param in params_of(optimizer)]


def enter(block):
    with block:
        pass


# Each gets the optimizer, and a state dict that the parent took before the fork.
ACTIONS = {
    "step": lambda o, _: o.step(),
    "load": lambda o, saved: o.load_state_dict(saved),
    "zero the gradients": lambda o, _: o.zero_grad(set_to_none=False),
    "add to a gradient": lambda o, _: first(o).grad.add_(first(o).detach()),
    "read a gradient": lambda o, _: first(o).grad.clone(),
    "measure a gradient": lambda o, _: first(o).grad.norm(),
    "write the state": lambda o, _: o.state[first(o)]["exp_avg"].zero_(),
    "read the state": lambda o, _: o.state[first(o)]["exp_avg"].clone(),
    "save": lambda o, _: torch.save(o.state_dict(), io.BytesIO()),
    "save the parent's dict": lambda _, saved: torch.save(saved, io.BytesIO()),
    "copy the parent's dict": lambda _, saved: copy.deepcopy(saved),
    "copy": lambda o, _: copy.deepcopy(o),
    "pickle": lambda o, _: pickle.dumps(o),
    "export": lambda o, _: o.torch_state_dict(),
    "read an average": lambda o, _: o.ema_weight(first(o)),
    "lend the averages": lambda o, _: enter(o.ema_weights()),
}


@pytest.mark.parametrize("action", ACTIONS.values(), ids=ACTIONS)
def test_the_child_gets_an_error_and_the_parent_is_unaffected(optimizer, action):
    def work():
        with pytest.raises(RuntimeError, match=r"forked from.*before the fork"):
            action(optimizer, saved)

    before, saved = everything(optimizer), optimizer.state_dict()
    assert status_of_a_child(work) == 0
    assert_same(everything(optimizer), before)
    optimizer.step()


def test_no_alias_from_before_the_fork_reaches_the_parent(optimizer):
    def write_with_torch():
        with pytest.raises(RuntimeError, match="data pointer"):
            alias.zero_()

    before, alias = everything(optimizer), optimizer.state[first(optimizer)]["exp_avg"].detach()
    array = alias.numpy()
    assert status_of_a_child(write_with_torch) == 0
    assert status_of_a_child(lambda: array.fill(0)) == -signal.SIGSEGV
    assert_same(everything(optimizer), before)


def test_the_child_may_train_from_a_copy_that_was_taken_before_the_fork(optimizer, tmp_path):
    def train(stepper):
        stepper.zero_grad()
        first(stepper).grad = torch.ones_like(first(stepper))
        stepper.step()
        return snapshot(stepper)

    def work():
        fresh = ADAMW(params_of(optimizer), ema_decay=0.5)
        fresh.load_state_dict(saved)
        torch.save([train(fresh), train(twin)], tmp_path / "results")

    saved, twin = copy.deepcopy(optimizer.state_dict()), copy.deepcopy(optimizer)
    assert status_of_a_child(work) == 0
    assert_same(torch.load(tmp_path / "results"), [train(optimizer)] * 2)


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, autograd refuses a forked child")
def test_the_parents_hooks_leave_the_childs_gradients_alone(optimizer):
    def work():
        optimizer.zero_grad()
        first(optimizer).sum().backward()
        assert_same(first(optimizer).grad, torch.ones_like(first(optimizer)))

    before = everything(optimizer)
    assert status_of_a_child(work) == 0
    assert_same(everything(optimizer), before)
