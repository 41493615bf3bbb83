"""Each member of Tensor does to an offloaded .grad what it does to a plain one, or raises."""

import copy
import inspect
import re

import numpy as np
import pytest
import torch

from fused_optim._tensors.host_gradient import HostGradient
from harness import SGD, assert_same

pytestmark = [pytest.mark.cublas, pytest.mark.filterwarnings("ignore")]

# The second is torch's message, where C++ asks for the memory.
REFUSALS = r"Use a \.clone\(\)|Cannot access data pointer"
VALUES = torch.tensor([[0.75, 0.25], [0.125, 0.5]])


def other(grad):
    return VALUES.to(grad.device) / 2


def calling(name, make_arguments):
    return lambda grad: getattr(grad, name)(*make_arguments(grad))


# A method is called with the first of these that a plain gradient accepts.
ARGUMENTS = [
    lambda _: (),
    lambda g: (other(g),),
    lambda _: (1,),
    lambda _: (4,),
    lambda _: (0, 1),
    lambda _: (2, 2),
    lambda _: (0, 1, 1),
    lambda _: ([1, 1],),
    lambda _: ((2, 2), (1, 2)),
    lambda g: (other(g), other(g)),
    lambda g: (0, other(g)[0]),
    lambda g: (other(g) > 0.2, 3.0),
    lambda _: (lambda *_: None,),
]
SPECIAL_USES = {
    "apply_": lambda g: g.apply_(lambda x: x + 1),
    "map_": lambda g: g.map_(other(g), max),
    "map2_": lambda g: g.map2_(other(g), other(g), max),
    "as_subclass": lambda g: g.as_subclass(torch.Tensor),
    "record_stream": lambda g: g.is_cuda and g.record_stream(torch.cuda.current_stream()),
    "set_ to a tensor": lambda g: g.set_(other(g)),
    "set_ to a storage": lambda g: g.set_(other(g).untyped_storage(), 0, (2, 2)),
    "set_ another": lambda g: other(g).set_(g),
    "set data": lambda g: setattr(g, "data", other(g)),
    "set real": lambda g: setattr(g, "real", other(g)),
    "set requires_grad": lambda g: setattr(g, "requires_grad", True),
    "hook": lambda g: (
        g.requires_grad_().register_hook(lambda each: 2 * each),
        g.square().sum().backward(),
        g.grad,
    )[2],
    "copy.copy": copy.copy,
    "Parameter": torch.nn.Parameter,
    "Tensor": torch.Tensor,
    "asarray": torch.asarray,
    "numpy.asarray": np.asarray,
    "from_dlpack": torch.from_dlpack,
    "to_dlpack": lambda g: torch.from_dlpack(torch.utils.dlpack.to_dlpack(g)),
    "_unsafe_view": lambda g: torch.ops.aten._unsafe_view(g, [4]),
    "sparse values": lambda g: torch.sparse_coo_tensor([[0, 1]], g, device=g.device)._values(),
}
UNINITIALISED = {"new", "new_empty", "new_empty_strided"}


def outcome(use, device, offloads):
    """What the use returns, and all that shows whether it shares memory with the gradient."""
    weight = torch.zeros(2, 2, device=device, requires_grad=True)
    optimizer = offloads and SGD([weight], offload="gradients")
    weight.backward(VALUES.to(device))
    assert isinstance(weight.grad, HostGradient) == offloads
    torch.manual_seed(0)
    result = use(weight.grad)
    seen = [values_of(result), values_of(weight.grad)]
    with torch.no_grad():
        weight.grad.add_(1)
        seen.append(values_of(result))
        for each in result if isinstance(result, tuple | list) else [result]:
            if isinstance(each, torch.Tensor) and each.layout == torch.strided:
                each.zero_()
            elif isinstance(each, np.ndarray):
                each.fill(0)
    del optimizer
    return [*seen, values_of(weight.grad)]


def values_of(result):
    if isinstance(result, tuple | list):
        return [values_of(each) for each in result]
    if isinstance(result, torch.Tensor):
        return result.detach().to_dense().clone()
    if isinstance(result, np.ndarray | torch.TypedStorage | torch.UntypedStorage):
        return result.tolist()
    if type(result) in (bool, int, float, complex):
        return result
    is_printable = isinstance(result, int | str | torch.dtype | torch.device | torch.layout)
    return list((str(result) if is_printable else type(result).__name__).encode())


def candidates():
    """For each name, the uses to try until one works on a plain gradient."""
    names = {name for name in dir(torch.Tensor) if name[0] != "_" or name.endswith("__")}
    names -= set(dir(type("AnyClass", (), {})))
    for name in sorted(names - UNINITIALISED):
        if inspect.isdatadescriptor(getattr(torch.Tensor, name)):
            yield name, [lambda grad, name=name: getattr(grad, name)]
        else:
            yield name, [calling(name, arguments) for arguments in ARGUMENTS]
    yield from ((name, [use]) for name, use in SPECIAL_USES.items())


def test_each_member_is_followed_or_refused(sending):
    followed, wrong = set(), {}
    for name, uses in candidates():
        for use in uses:
            try:
                expected = outcome(use, sending, offloads=False)
            except Exception:
                continue
            try:
                assert_same(outcome(use, sending, offloads=True), expected)
                followed.add(name)
            except Exception as error:
                if not re.search(REFUSALS, str(error)):
                    wrong[name] = error
            break
    assert not wrong
    assert len(followed) > 500
    assert followed >= {"data", "set data", "copy.copy", "hook", "record_stream", "requires_grad_"}
