"""The private parts of torch that the rest of the package needs, each behind a name of ours."""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _python_dispatch, _pytree

from . import callers

TorchDispatchMode = _python_dispatch.TorchDispatchMode
# Unlike `with mode`, these two change nothing but this thread's stack of modes.
push_dispatch_mode = _python_dispatch._push_mode
pop_dispatch_mode = _python_dispatch._pop_mode
map_instances = _pytree.tree_map_only
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
# Where a DTensor keeps this rank's shard, and its mesh and placements.
LOCAL_TENSOR, SPEC = "_local_tensor", "_spec"
# FSDP1 sets one of these on each parameter that it manages.
FSDP1_MARKS = ("_fsdp_flattened", "_is_flat_param")


def make_dtensor(local: Tensor, spec: Any, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """With the mesh and placements of `spec`. DTensor.from_local would move `local` to the mesh."""
    from torch.distributed.tensor import DTensor

    meta = spec.tensor_meta._replace(shape=torch.Size(shape), stride=strides, dtype=local.dtype)
    return DTensor(local, dataclasses.replace(spec, tensor_meta=meta), requires_grad=False)


def replicated_along(spec: Any, dim: int) -> Any:
    """A DTensor's spec, with replicas in the place of any shards of that dimension."""
    from torch.distributed.tensor import Replicate

    placements = tuple(
        Replicate() if getattr(p, "dim", None) == dim else p for p in spec.placements
    )
    if placements == spec.placements:
        return spec
    return type(spec)(spec.mesh, placements, tensor_meta=spec.tensor_meta)


def drop_gathered_weights(params: Iterable[Tensor]) -> None:
    """Makes FSDP2 gather these again. After a forward pass, its root keeps what it has gathered."""
    composable = sys.modules.get("torch.distributed._composable_state")
    fsdp, ids = sys.modules.get("torch.distributed.fsdp"), set(map(id, params))
    for module in list(composable._module_state_mapping) if composable and fsdp else ():
        if fsdp and isinstance(module, fsdp.FSDPModule):
            state = module._get_fsdp_state()
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            own = (each.sharded_param for group in groups if group for each in group.fsdp_params)
            if not ids.isdisjoint(map(id, own)):
                module.reshard()


def alias_dtensor(tensor: Any, cls: Any) -> Tensor:
    """The same shard and spec, as an instance of DTensor or of a subclass."""
    alias: Tensor = cls(tensor._local_tensor, tensor._spec, requires_grad=False)
    return alias


def make_wrapper(cls: Any, like: Tensor, offset: int, device: torch.device) -> Any:
    """An instance of a subclass, with no memory, that has the shape and strides of `like`."""
    wrapper = Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), offset, dtype=like.dtype, device=device
    )
    torch._C._set_throw_on_mutable_data_ptr(wrapper)  # or an extension would get a null pointer
    return wrapper


def reattach_hooks(param: Any) -> None:
    """After torch.utils.swap_tensors, a tensor still lists its hooks, but autograd calls none."""
    param._post_accumulate_grad_hooks = param._post_accumulate_grad_hooks


def written_by(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an op writes to, with lists flattened."""
    declared = op._schema.arguments
    given = {each.name: value for each, value in zip(declared, args, strict=False)} | kwargs
    written = (each.name for each in declared if each.alias_info and each.alias_info.is_write)
    return _pytree.tree_leaves([given.get(name) for name in written])


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def awaited(tensor: Any) -> Any:
    """The result of an asynchronous collective as a plain tensor; anything else as it is."""
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    is_pending = collectives and isinstance(tensor, collectives.AsyncCollectiveTensor)
    return tensor.wait() if is_pending else tensor


def checkpoint_names(model: torch.nn.Module, name: str) -> set[str]:
    """What torch.distributed.checkpoint calls a parameter: its name without wrappers' prefixes."""
    from torch.distributed.checkpoint.state_dict import _get_fqns

    return _get_fqns(model, name)


def record_overflow(scaler: Any, optimizer: torch.optim.Optimizer, overflow: Tensor) -> None:
    """Replaces what a GradScaler found in the optimizer's gradients, before its update()."""
    device = scaler._scale.device
    record = scaler._per_optimizer_states[id(optimizer)]
    record["found_inf_per_device"] = {device: overflow.to(device, torch.float32)}


def running_autograd_node() -> Any:
    """The node that backward is running on this thread, or None."""
    return torch._C._current_autograd_node()


def after_this_backward(callback: Callable[[], None]) -> None:
    """Calls it when the innermost running backward pass ends, unless that fails."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def will_backward_run(node: Any) -> bool:
    return bool(torch._C._will_engine_execute_node(node))


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether it is one of autograd's zeros, which have no memory."""
    return bool(tensor._is_zerotensor())


def version_of(tensor: Tensor) -> int:
    """A number that each write in place advances."""
    return int(tensor._version)


def set_allocator_settings(settings: str) -> None:
    torch._C._accelerator_setAllocatorSettings(settings)


def are_cut_by_fsdp1(params: Iterable[Tensor]) -> bool:
    """Whether other ranks have the rest of them. With NO_SHARD, or on one rank, none does."""
    own = [param for param in params if any(hasattr(param, mark) for mark in FSDP1_MARKS)]
    is_whole = any(
        param.ndim > 1 or param.shape == getattr(param, "_unpadded_unsharded_size", None)
        for param in own
    )
    return bool(own) and not is_whole and torch.distributed.get_world_size() > 1


def is_stepping_only_to_make_state() -> bool:
    """torch's get_state_dict and set_state_dict step a new optimizer on gradients of zero."""
    return callers.is_inside("torch.distributed.checkpoint.state_dict", "_init_optim_state")
