"""Having the compiled module plan a step, for all the parameters or for a selection of them."""

import functools

from .. import _C
from .._options.groups import shared_memory_error
from .._options.tables import Tables
from .._runtime.threads import thread_count
from .._tensors import host_gradient, overlap, shards, wrappers
from .._weights.weight import Weight
from .core import Core
from .request import StepRequest
from .resolver import Resolved, Resolver


def selected(tables: Tables, request: StepRequest) -> Tables:
    """With only the selected parameters, so that a bucket's cost does not grow with the model."""
    if request.selection is None:
        return tables
    groups = [
        {**tables.groups[at], "params": [tables.groups[at]["params"][index] for index in indices]}
        for at, indices in request.selection.places.items()
    ]
    for group, indices in zip(groups, request.selection.places.values(), strict=True):
        if names := group.get("param_names"):
            group["param_names"] = [names[index] for index in indices]
    selected = (param for group in groups for param in group["params"])
    state = {param: tables.state[param] for param in selected if param in tables.state}
    return Tables(groups, state, tables.defaults)


def plan_step(
    core: Core, tables: Tables, request: StepRequest, resolver: Resolver, on_host: list[Weight]
) -> _C.Step:
    """`tables` are the selected ones, and the resolver's are whole."""
    places = list(request.selection.places.items()) if request.selection else []

    def resolve_selected(group_index: int, index: int) -> Resolved:
        at, indices = places[group_index]
        return resolver(at, indices[index])

    plan = _C.Step(
        _C.PlanInputs(
            core.spec.schema,
            tables.groups,
            tables.defaults,
            tables.state,
            request.gradients,
            host_gradient.memory_of,
            wrappers.for_writing,
            core.placement.locations,
            shards.sharded_type(),
            core.geometries,
            resolve_selected if request.selection else resolver,
            core.keys_to_adopt,
            functools.partial(core.adopt_group_keys, resolver.tables),
            thread_count(core.settings.num_threads),
            {id(each.param): each.place for each in on_host} if on_host else {},
        )
    )
    params, pair = plan.params(), plan.overlap(with_inputs=False)
    if pair is None and resolver.has_stand_ins:  # the plan has seen only their copies
        pair = overlap.find_pair([shards.local_part(param) for param in params])
    if pair is not None:
        first, second = (params[at] for at in pair)
        is_listed_twice = first is second and pair[0] != pair[1]
        raise shared_memory_error(resolver.tables.groups, first, second, is_listed_twice)
    return plan
