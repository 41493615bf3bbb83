"""Code that uses an offloaded .grad gets the right result, or an error with a remedy."""

import copy
import pickle
from unittest import mock

import pytest
import torch

import fused_optim
from fused_optim._tensors.host_gradient import HostGradient
from fused_optim._tensors.host_sum import HostSum
from harness import ADAMW, INF, assert_same, through_a_file
from models import assert_same_as_resident, backward, batches, twins

pytestmark = pytest.mark.cublas


def in_inference_mode(weight):
    with torch.inference_mode():
        return weight.grad.to(torch.float64), weight.grad.to(weight.dtype).reshape(-1).sum()


def move_into_a_buffer(weight):
    flat = weight.new_ones(2 * weight.numel())
    weight.grad.data = flat[: weight.numel()].view_as(weight)
    weight.sum().backward()
    return flat.mul_(0.5).clone()


def replace_the_data_and_write(weight):
    grad = weight.grad
    grad.note = 3
    grad.data = grad.data * 2
    return grad.mul_(10).clone(), weight.grad is grad, grad.note


def replace_the_data_of_an_alias(weight):
    alias = weight.grad.detach()
    alias.data = alias * 2
    row = weight.grad[0]
    row.data = weight.grad[1]
    return alias.mul_(10).clone(), row.mul_(10).clone()


def scale_the_data_by_assignment(weight):
    row = weight.grad[0]
    weight.grad.data /= 4
    return row.clone()


USES = {
    "read": lambda w: (w.grad * 2, w.grad.isfinite().all(), w.grad.float(), w.grad[0, 0].item()),
    "to the CPU": lambda w: (w.grad.detach().to("cpu", copy=True), w.grad[0].tolist()),
    "views": lambda w: torch.cat([w.grad.T[3], w.grad.view(-1)[5:50:2], *w.grad[1:].unbind()]),
    "other norms": lambda w: (w.grad.norm(1), w.grad.norm(dim=0), w.grad[1].norm()),
    "scale": lambda w: w.grad.mul_(0.3) is w.grad,
    "scale the data": lambda w: w.grad.data.div_(3).clone(),
    "mask rows": lambda w: w.grad.__setitem__(slice(2, 5), 0),
    "write through a view": lambda w: w.grad.T[1].fill_(7).clone(),
    "add with a factor": lambda w: w.grad.add_(w.detach(), alpha=0.5).clone(),
    "add a row": lambda w: w.grad.add_(w.detach()[0]).add_(1.5).clone(),
    "add itself": lambda w: w.grad.add_(w.grad).clone(),
    "as an output": lambda w: torch.mul(w.detach(), 2, out=w.grad).clone(),
    "zero, then write": lambda w: w.grad.zero_()[0].add_(1).clone(),
    "assign": lambda w: setattr(w, "grad", w.grad / 2),
    "assign the data": lambda w: setattr(w.grad, "data", w.grad.data / 2),
    "assign a buffer as the data": move_into_a_buffer,
    "assign the data, then write": replace_the_data_and_write,
    "assign the data of an alias": replace_the_data_of_an_alias,
    "assign the same data": scale_the_data_by_assignment,
    "write to a shallow copy": lambda w: copy.copy(w.grad).mul_(3).clone(),
    "write to an undeclared view": lambda w: w.grad.unsafe_chunk(2)[1].mul_(3).clone(),
    "copies": lambda w: (copy.deepcopy(w.grad), pickle.loads(pickle.dumps(w.grad))),
    "save": lambda w: through_a_file(w.grad),
    "print": lambda w: "tensor([[" in repr(w.grad),
    "in inference mode": in_inference_mode,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_uses_before_and_between_micro_batches(sending, use):
    def loop(model, optimizer):
        results = []
        for _ in range(2):
            backward(model, 2)
            results.append(use(model.embedding.weight))
        optimizer.step()
        return results

    assert_same_as_resident(sending, loop, max_grad_norm=1.0)


CLIPPERS = {
    "ours": lambda params: fused_optim.clip_grad_norm_(params, 0.1),
    "ours, largest": lambda params: fused_optim.clip_grad_norm_(params, 0.01, INF),
    "ours, count": lambda params: fused_optim.clip_grad_norm_(params, 0.1, 0),
    "torch": lambda params: torch.nn.utils.clip_grad_norm_(params, 0.1, foreach=False),
    "by value": lambda params: torch.nn.utils.clip_grad_value_(params, 0.001),
}


@pytest.mark.parametrize("clip", CLIPPERS.values(), ids=CLIPPERS)
def test_outside_clipping(sending, clip):
    def loop(model, optimizer):
        backward(model, 2)
        norm = clip(model.parameters())
        optimizer.step()
        return norm

    assert_same_as_resident(sending, loop, skip_nonfinite=True)


@pytest.mark.parametrize("fuses", [False, True])
@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("cls", [torch.amp.GradScaler, fused_optim.GradScaler])
def test_scalers(sending, cls, unscales, fuses):
    def loop(model, optimizer):
        scaler = cls(sending, init_scale=8.0)
        for step in range(3):
            for batch in batches(2):
                scaler.scale(model(batch) * (INF if step == 1 else 1)).backward()
            if unscales:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            model.zero_grad()
        assert scaler.get_scale() == 4
        assert optimizer.state[model.embedding.weight]["step"] == 2

    options = {"fuse_grad_scaler": fuses, "max_grad_norm": 1.0}
    assert_same_as_resident(sending, loop, dtype=torch.float32, **options)


def test_an_op_on_lists_fetches_one_gradient_at_a_time(sending):
    model, _ = twins(sending)
    optimizer = ADAMW(model.parameters(), offload="gradients")
    backward(model)
    grads = [p.grad for p in optimizer.param_groups[0]["params"] if p.grad is not None]
    before, calls = [grad.clone() for grad in grads], mock.Mock()
    with (
        mock.patch.object(HostSum, "fetch", autospec=True, side_effect=HostSum.fetch) as fetch,
        mock.patch.object(HostSum, "replace", autospec=True, side_effect=HostSum.replace) as back,
    ):
        calls.attach_mock(fetch, "fetch")
        calls.attach_mock(back, "back")
        torch._foreach_mul_(grads, 2.0)
    assert [name for name, *_ in calls.mock_calls] == ["fetch", "back"] * len(grads)
    assert_same(list(torch._foreach_div(grads, 2.0)), before)


@pytest.mark.parametrize(
    "use",
    [
        lambda grad: grad.data_ptr(),
        lambda grad: grad.numpy(),
        lambda grad: grad.share_memory_(),
        lambda grad: grad.untyped_storage().fill_(0),
        lambda grad: grad.untyped_storage().resize_(0),
        lambda grad: copy.deepcopy(grad.untyped_storage()),
        lambda grad: grad.__cuda_array_interface__,
        lambda grad: grad.t_(),
        lambda grad: grad.new_empty(0).set_(grad),
        lambda grad: torch.ones(3, device=grad.device, out=grad[:0]),
        lambda grad: (grad[0], setattr(grad, "data", grad * 2)),
        lambda grad: grad.view(torch.int32),
        lambda grad: fused_optim.ops.scale_([grad], 2.0),
        lambda grad: fused_optim.ops.l2norm([grad]),
    ],
)
def test_what_needs_real_memory_names_the_remedy(sending, use):
    def loop(model, optimizer):
        backward(model)
        if isinstance(grad := model.embedding.weight.grad, HostGradient):
            with pytest.raises((RuntimeError, TypeError), match=r"\.clone\(\).*offload='state'"):
                use(grad)
        optimizer.step()

    assert_same_as_resident(sending, loop, dtype=torch.float32)


def test_a_gradient_that_is_kept_never_shows_a_later_ones_values(sending):
    model, plain = twins(sending)
    optimizer = ADAMW(model.parameters(), offload="gradients")
    for each in (model, plain):
        backward(each)
    kept = model.embedding.weight.grad
    optimizer.zero_grad()
    assert_same(kept.clone(), plain.embedding.weight.grad)
    backward(model, 2)
    for use in (torch.sum, torch.Tensor.zero_, torch.Tensor.norm, torch.Tensor.t):
        with pytest.raises(RuntimeError, match=r"is gone.*\.clone\(\)"):
            use(kept)
    assert repr(kept) == "HostGradient(discarded)"


def test_a_model_that_is_converted_keeps_its_gradients(sending):
    def loop(model, optimizer):
        backward(model)
        model.to(sending)
        model.float()
        backward(model, 2)
        optimizer.step()

    assert_same_as_resident(sending, loop, max_grad_norm=1.0)


@pytest.mark.parametrize("swaps", [False, True])
def test_a_gradient_that_is_kept_follows_a_conversion(sending, swaps, monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", swaps)

    def loop(model, optimizer):
        backward(model)
        kept = model.embedding.weight.grad
        model.float()
        kept.mul_(3)
        optimizer.step()

    assert_same_as_resident(sending, loop, max_grad_norm=1.0)


def test_data_that_cannot_be_the_gradient_loses_nothing(sending):
    def loop(model, optimizer):
        backward(model)
        if isinstance(grad := model.embedding.weight.grad, HostGradient):
            with pytest.raises(RuntimeError, match="size"):
                grad.data = grad[:1].clone()
            assert model.embedding.weight.grad is grad
        optimizer.step()

    assert_same_as_resident(sending, loop)


def test_a_gradient_in_the_users_own_buffer_stays_there(sending):
    def loop(model, optimizer):
        weight = model.embedding.weight
        flat = weight.new_zeros(2 * weight.numel())
        weight.grad = flat[: weight.numel()].view_as(weight)
        backward(model, 2)
        flat.mul_(0.5)
        optimizer.step()

    assert_same_as_resident(sending, loop, max_grad_norm=1.0)


def test_torchs_own_optimizer_can_step_on_them(sending):
    def loop(model, optimizer):
        backward(model, 2)
        torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=False).step()

    assert_same_as_resident(sending, loop)
