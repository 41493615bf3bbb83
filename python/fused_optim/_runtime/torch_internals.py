"""The private parts of torch that the rest of the package needs, each behind a name of ours."""

import dataclasses
import functools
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


def replicated_along(spec: Any, dims: tuple[int, ...]) -> Any:
    """A DTensor's spec, with replicas in the place of any shards of those dimensions."""
    from torch.distributed.tensor import Replicate

    placements = tuple(
        Replicate() if getattr(p, "dim", None) in dims else p for p in spec.placements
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


def tensors_in(nested: object) -> list[Tensor]:
    return [each for each in _pytree.tree_leaves(nested) if isinstance(each, Tensor)]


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


@functools.cache
def make_scalers_wait_for_their_copies() -> None:
    """Mends a race in every GradScaler whose scale is on a GPU and whose gradients are on the CPU.

    torch starts to copy the scale to the CPU, and reads that copy before it has arrived. A scaler
    calls nothing of the model's or the optimizer's in between, so no hook could do the waiting.
    """
    replicator: Any = torch.amp.grad_scaler._MultiDeviceReplicator
    start_copy = replicator.get

    def get(self: Any, device: torch.device) -> Any:
        copy = start_copy(self, device)
        if copy.is_cpu and self.master.is_cuda:
            torch.cuda.current_stream(self.master.device).synchronize()
        return copy

    replicator.get = get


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
    with without_subclass_functions():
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
    """Before they save or load, torch and torchtitan step on gradients of zero, at a rate of 0."""
    return callers.is_inside(
        "torch.distributed.checkpoint.state_dict", "_init_optim_state"
    ) or callers.is_inside("torchtitan.components.optim.utils", "init_optim_state")


def reattach_tensor_hooks(param: Any) -> None:
    """As `reattach_hooks`, for the hooks that run before a gradient is accumulated."""
    param._backward_hooks = param._backward_hooks


def hook_first(param: Any, hook: Callable[[Tensor], None]) -> Any:
    """Registers a post-accumulate hook that runs before the others, and returns its handle."""
    handle = param.register_post_accumulate_grad_hook(hook)
    hooks = param._post_accumulate_grad_hooks
    for key in list(hooks)[:-1]:  # autograd does not see what move_to_end does
        hooks[key] = hooks.pop(key)
    return handle


def has_hook(param: Any, handle: Any) -> bool:
    return handle.id in (param._post_accumulate_grad_hooks or ())


def has_fsdp2_added() -> bool:
    """For a hook: whether FSDP2 is calling it, and has found a gradient already in .grad."""
    frame: Any = sys._getframe()
    while frame is not None and "to_accumulate_grad" not in frame.f_code.co_varnames:
        frame = frame.f_back
    return frame is not None and bool(frame.f_locals["to_accumulate_grad"])


def is_held_elsewhere(owner: Any, name: str) -> bool:
    """Whether Python or C++ refers to a tensor other than through this attribute of its owner.

    The name is "grad", "_base" or LOCAL_TENSOR. The caller's own variables count as references.
    """
    return _references(owner, name) != _references(_sole_owner(name), name)


def may_be_saved_for_backward(leaf: Any) -> bool:
    """Whether C++ refers to the leaf, other than through the node that accumulates its gradient."""
    return bool(leaf._use_count() > _sole_use_count() + leaf.requires_grad)


def is_lent(view: Tensor) -> bool:
    """Whether it is a view of a tensor that some Python object refers to."""
    if not is_view(view):
        return False
    return _references(view, "_base")[0] != _references(_sole_owner("_base"), "_base")[0]


def shares_memory(tensor: Tensor, harmless: Tensor | None = None) -> bool:
    """Whether Python refers to its storage, or any tensor but `harmless` and that one's base."""
    known = [] if harmless is None else [harmless, harmless._base]
    excused = sum(each is not None and have_same_storage(each, tensor) for each in known)
    in_python, in_cpp = _storage_references(tensor)
    return (in_python, in_cpp - excused) != _sole_storage_references()


def _references(owner: Any, name: str) -> tuple[int, int]:
    tensor = getattr(owner, name)
    return sys.getrefcount(tensor), tensor._use_count()


def _storage_references(tensor: Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return sys.getrefcount(storage), torch._C._storage_Use_Count(storage._cdata)


@functools.cache
def _sole_storage_references() -> tuple[int, int]:
    return _storage_references(_sole_owner("grad"))


@functools.cache
def _sole_use_count() -> int:
    return int(_sole_owner("grad")._use_count())


def _sole_owner(name: str) -> Any:
    """An example to compare with, since the counts depend on the releases of Python and torch."""
    owner = torch.empty(1, device="cpu")
    if name == "_base":
        return owner[:]
    setattr(owner, name, torch.empty_like(owner))
    return owner


def is_held_by_cpp(tensor: Any) -> bool:
    """As it is by the parameter whose .grad it is, by its views, and by autograd's graphs."""
    return bool(tensor._use_count() > 1)


def have_same_storage(first: Tensor, second: Tensor) -> bool:
    return bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


def refuse_writes(tensor: Tensor) -> None:
    """Makes torch raise on a write to this tensor's storage, through whichever tensor."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)


def unreadable_alias(tensor: Tensor, reason: str) -> Tensor | None:
    """A tensor of the same shape whose values raise. A torch without CUDA cannot make one."""
    if forbid := getattr(torch._C, "_set_storage_access_error_msg", None):
        forbid(alias := tensor.detach(), reason)
        return alias
    return None


def with_own_storage(tensor: Tensor) -> Tensor:
    """An alias that torch does not know to be one. It keeps the memory alive."""
    return torch._C._from_dlpack(torch._C._to_dlpack(tensor))


def storage_key(tensor: Tensor) -> int:
    """The same for all tensors that share a storage, for as long as that storage lives."""
    return int(tensor.untyped_storage()._cdata)


def is_being_transformed() -> bool:
    """By torch.func, torch.export or torch.jit.trace."""
    is_recorded = torch.compiler.is_exporting() or torch._C._is_tracing()
    return bool(is_recorded or torch._C._are_functorch_transforms_active())


def is_being_compiled() -> bool:
    """Whether torch.compile is looking at a function's tensors, and not running it."""
    return torch._guards.TracingContext.try_get() is not None


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def will_accumulate(node: Any) -> bool:
    """Whether backward is going to add to the .grad of that leaf, as autograd.grad is not."""
    try:
        return will_backward_run(node)
    except RuntimeError:  # which is torch's answer for a leaf under autograd.grad
        return False


def count_gradient_hooks(param: Any) -> int:
    return len(param._backward_hooks or ()) + len(param._post_accumulate_grad_hooks or ())


def may_hook_saved_tensors() -> bool:
    """False under somebody's own hooks, such as a checkpoint's, and where torch forbids any."""
    autograd: Any = torch._C._autograd
    is_taken = autograd._top_saved_tensors_default_hooks(False) is not None
    return bool(autograd._saved_tensors_hooks_is_enabled() and not is_taken)


def is_under_ddp() -> bool:
    """Whether DistributedDataParallel's forward is running."""
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def own_parts(module: torch.nn.Module) -> tuple[object, ...]:
    """Its dict of parameters, and then its children, parameters and buffers."""
    params = module._parameters
    return params, *module._modules.values(), *dict.values(params), *module._buffers.values()


def set_own_parameters(module: torch.nn.Module, params: dict[str, Any]) -> None:
    vars(module)["_parameters"] = params


def apply_of(cls: type[torch.nn.Module]) -> Callable[..., Any]:
    """The method through which a module's `to` converts each of its tensors."""
    return cls._apply


def move_buffers(model: torch.nn.Module, device: torch.device) -> None:
    """A buffer that several modules share stays shared."""
    moved = {id(each): (each, each.to(device)) for each in model.buffers() if each.device != device}
    for module in model.modules() if moved else ():
        own = module._buffers
        own.update({name: moved[id(each)][1] for name, each in own.items() if id(each) in moved})


def is_managed_by_fsdp(module: torch.nn.Module) -> bool:
    """Of either version."""
    return bool(vars(module).get("_is_fsdp_managed_module"))


def as_class(tensor: Tensor, cls: Any) -> Any:
    """An alias that shares the tensor's version, and has no history."""
    return Tensor._make_subclass(cls, tensor)


def compiled_members() -> dict[str, Any]:
    """Tensor's public methods and attributes that are written in C++, and are not operators."""
    operators = {name.split(".")[0] for name in torch._C._dispatch_get_all_op_names()}
    members = vars(torch._C.TensorBase).items()
    return {n: each for n, each in members if n[0] != "_" and f"aten::{n}" not in operators}


def all_reduce_now(op: Any, tensors: list[Tensor], args: Sequence[Any]) -> None:
    """Calls c10d's allreduce_ on other tensors than those in `args`, and waits for it."""
    _, work = op(tensors, *args[1:4], True, *args[5:])  # only an asynchronous call gives a Work
    torch.distributed.Work.unbox(work).wait()


def finished_work(tensors: list[Tensor]) -> Any:
    """The Work that an op of c10d returns, for a collective that has ended with this result."""
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    future.set_result(tensors)
    c10d: Any = torch._C._distributed_c10d
    return c10d._create_work_from_future(future).boxed()
