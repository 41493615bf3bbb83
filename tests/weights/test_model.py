"""offload_weights' arguments and refusals, and what can be done with the model afterwards."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

from fused_optim import FusedAdamW, offload_weights
from fused_optim._runtime import host_memory, meminfo
from fused_optim._weights import modules
from harness import assert_same
from streamed import (
    Layer,
    Net,
    NoHostArithmetic,
    TwoStacks,
    WithBuffers,
    assert_alike,
    batch,
    fetches_of,
    pair,
    train,
)

LAYERS = [f"layers.{at}" for at in range(4)]


def whole_blocks(model):
    blocks = modules.streamer_of(model).survey.blocks
    return [n for n, m in model.named_modules() if m in blocks and blocks[m].is_whole]


def test_by_default_the_blocks_are_the_members_of_stacks():
    found = whole_blocks(offload_weights(TwoStacks(), "cpu"))
    assert found == [*LAYERS, "others.0", "others.2", "nested.0.0", "nested.0.1"]
    assert whole_blocks(offload_weights(nn.Sequential(nn.Linear(2, 2), nn.ReLU()), "cpu")) == []


@pytest.mark.parametrize(
    ("choose", "expected"),
    [
        (lambda _: Layer, LAYERS),
        (lambda _: " Layer", LAYERS),
        (lambda _: "layers", LAYERS),
        (lambda model: model.layers, LAYERS),
        (lambda model: model.layers[1], ["layers.1"]),
        (lambda model: ("layers.2", model.head), ["layers.2", "head"]),
        (lambda model: iter([model]), [""]),
        (lambda _: [], []),
    ],
)
def test_blocks_may_be_modules_classes_or_names(late, choose, expected):
    models = pair(model := Net("reentrant"), late, blocks=choose(model))
    assert whole_blocks(model) == expected
    for each in models:
        train(each, FusedAdamW(each.parameters()), late)
    assert_alike(*models)


@pytest.mark.parametrize(
    ("given", "expected"),
    [("1.5kb", 1500), (" 2 GiB", 2 << 30), ("4e9", 4e9), (1e3, 1000), ("None", torch.inf)],
)
def test_gpu_bytes_may_have_a_unit(given, expected):
    assert (
        modules.streamer_of(offload_weights(Net(), " CPU", gpu_bytes=given)).gpu_bytes == expected
    )


class Quantised(nn.Parameter):
    pass


def spoiled(change):
    change(model := Net())
    return model


@pytest.mark.parametrize(
    ("model", "options", "error", "match"),
    [
        (lambda: [Net()], {}, TypeError, "takes an nn.Module"),
        (Net, {"device": "meta"}, ValueError, "cannot compute on meta"),
        (Net, {"blocks": "Layr"}, ValueError, "no such module.*Embedding, Layer, "),
        (Net, {"blocks": Layer()}, ValueError, "that Layer"),
        (Net, {"blocks": 3}, TypeError, "classes or names"),
        (Net, {"gpu_bytes": -1}, ValueError, "gpu_bytes"),
        (Net, {"gpu_bytes": "lots"}, ValueError, "such as"),
        (Net, {"gpu_bytes": True}, ValueError, "gpu_bytes"),
        (Net, {"activations": "no"}, TypeError, "True or False"),
        (
            lambda: spoiled(lambda m: m.head.to("meta")),
            {},
            ValueError,
            "head.weight is on the meta",
        ),
        (lambda: spoiled(lambda m: m.layers.append(nn.LazyLinear(2))), {}, ValueError, "no shape"),
        (
            lambda: spoiled(lambda m: setattr(m.head, "weight", Quantised(m.head.weight.data))),
            {},
            TypeError,
            "head.weight, which is a Quantised. Load the model without quantisation",
        ),
        (
            lambda: spoiled(lambda m: setattr(m.head.weight, "data", m.embedding.weight.data)),
            {},
            ValueError,
            "embedding.weight and head.weight share memory",
        ),
    ],
)
def test_what_cannot_work_is_refused_and_nothing_changes(model, options, error, match):
    model = model()
    first = getattr(model, "embedding", nn.Linear(1, 1))
    address = first.weight.data_ptr()
    with pytest.raises(error, match=match):
        offload_weights(model, **{"device": "cpu", **options})
    assert first.weight.data_ptr() == address
    assert "forward" not in vars(first)


def test_it_is_called_once():
    model = offload_weights(Net(), "cpu")
    for again in (model, model.head, nn.Sequential(model)):
        with pytest.raises(ValueError, match="Call it once"):
            offload_weights(again, "cpu")
    model(batch("cpu")).backward()


def test_the_hosts_memory_must_hold_the_weights_and_then_the_gradients_and_state(monkeypatch):
    model = nn.Linear(1000, 1000, bias=False)
    model.weight.data = torch.frombuffer(bytearray(4 * 10**6), dtype=torch.float32).view(1000, -1)
    monkeypatch.setattr(meminfo, "free_swap_bytes", lambda: 0)
    monkeypatch.setattr(meminfo, "free_bytes", lambda: 3 * 10**6)
    with pytest.raises(MemoryError, match=r"needs 0.004 GB of host memory for the weights"):
        offload_weights(model, "cpu")
    monkeypatch.setattr(meminfo, "free_bytes", lambda: 7 * 10**6)
    offload_weights(model, "cpu")
    with pytest.raises(MemoryError, match=r"0.004 GB of gradients.*fit: state_dtype='int8'"):
        FusedAdamW(model.parameters())
    FusedAdamW(model.parameters(), state_dtype="int8")


def test_it_keeps_the_parameters_their_gradients_and_the_modules_interface(late):
    model = WithBuffers().to(late)
    model(batch(late)).backward()
    params, signature = list(model.parameters()), inspect.signature(model.forward)
    resident = copy.deepcopy(model)
    for param, twin in zip(params, resident.parameters(), strict=True):
        twin.grad = param.grad.clone()
    assert offload_weights(model, late) is model
    assert list(map(id, model.parameters())) == list(map(id, params))
    assert (type(model), inspect.signature(model.forward)) == (WithBuffers, signature)
    kind = "pinned" if late == "cuda" else "pageable"
    assert {host_memory.kind_of(param) for param in params} == {kind}
    assert {buffer.device.type for buffer in model.buffers()} == {late}
    for each in (model, resident):
        each(batch(late)).backward()
    assert_alike(model, resident)


def test_a_forward_that_the_module_was_given_still_runs(device):
    model = Net()
    model.norm.forward = lambda x: x * model.norm.weight
    offload_weights(model, device)(batch(device)).backward()
    assert model.norm.weight.grad.any()
    assert model.norm.bias.grad is None


def test_a_module_sees_a_parameter_with_its_attributes_and_may_add_one(device):
    class Curious(nn.Linear):
        def forward(self, x):
            assert isinstance(self.weight, nn.Parameter)
            assert (self.weight.label, self.weight.device) == ("mine", x.device)
            self.again, self.new = self.weight, nn.Parameter(torch.ones(1))
            return super().forward(x)

    model = Curious(2, 2).requires_grad_(False)
    model.weight.label = "mine"
    offload_weights(model, device)(torch.ones(2, device=device))
    assert model.again is model.weight
    assert type(model.new) is nn.Parameter


def test_inputs_that_are_all_on_the_cpu_move_to_the_device(device):
    model, resident = pair(Net(), device)
    assert_same(model(words=batch("cpu")), resident(batch(device)))

    class Places(nn.Module):
        def forward(self, first, second):
            return first[0].device.type, second["lengths"].device.type

    places, here = offload_weights(Places(), device), torch.ones(2)
    assert places([here], {"lengths": here}) == (device, device)
    assert places([here.to(device)], {"lengths": here}) == (device, "cpu")
    assert places(here.to(device), {"lengths": here}) == (device, "cpu")


def test_to_moves_only_the_buffers_and_still_converts_the_weights(device):
    model = offload_weights(nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3)), device)
    model(torch.ones(2, 2, 4, 4, device=device)).sum().backward()
    address, values = model[0].weight.data_ptr(), model[0].weight.detach().clone()
    with pytest.raises(ValueError, match="cannot be moved to meta"):
        model.to("meta")
    if device == "cpu":  # any other device will do for this
        modules.streamer_of(model).survey.device = torch.device(device := "meta")
    nn.ModuleList([model]).to(device)
    assert model[0].weight.data_ptr() == address
    assert model[1].running_mean.device.type == device
    model.to(device, torch.float64, memory_format=torch.channels_last)
    assert all(param.is_cpu and param.grad.is_cpu for param in model.parameters())
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert_same(model[0].weight.detach(), values.double())


def test_modules_that_are_added_later_travel_too(late):
    models = pair(Net("non-reentrant"), late)
    for model, place in zip(models, ("cpu", late), strict=True):
        model(batch(late))
        torch.manual_seed(1)
        model.layers[1].up = nn.Sequential(model.layers[1].up, nn.Linear(128, 128).to(place))
        model.layers.append(Layer().to(place))
        model.head = nn.Sequential(copy.deepcopy(model.head))
        train(model, FusedAdamW(model.parameters()), late)
    assert_alike(*models)
    with fetches_of(models[0]) as fetched:
        models[0](batch(late))
    assert sorted(fetched) == sorted(name for name, _ in models[0].named_parameters())


def test_a_deep_copy_streams_its_own_weights(late):
    model, resident = pair(Net(), late, gpu_bytes=None)
    for each in (model, resident):
        train(each, FusedAdamW(each.parameters()), late, steps=1)
    twin = copy.deepcopy(nn.ModuleList([model]))[0].to(late)
    train(model, FusedAdamW(model.parameters()), late, steps=1)
    for each in (twin, resident):
        each(batch(late)).backward()
    assert_alike(twin, resident)
    assert whole_blocks(twin) == LAYERS
    with NoHostArithmetic(twin):
        twin(batch(late))


def test_a_pickle_is_a_plain_model(late):
    model, resident = pair(nn.Sequential(Layer(), Layer()), late)
    model(x := torch.ones(64, device=late)).sum().backward()
    saved = pickle.dumps(model)
    assert b"fused_optim._" not in saved
    plain = pickle.loads(saved).to(late)
    assert plain[0].gain.device == x.device
    assert_same(plain(x), resident(x))
    assert_same(offload_weights(plain, late)(x), resident(x))


def test_functional_call(late):
    models = pair(Net(), late)
    bias = torch.ones(64, device=late, requires_grad=True)
    losses = [torch.func.functional_call(m, {"norm.bias": bias}, batch(late)) for m in models]
    assert_same(*(torch.autograd.grad(loss, bias) for loss in losses))


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_gets_an_error_from_pinned_weights_and_the_parent_goes_on():
    model, resident = pair(Net(), "cuda", gpu_bytes=None)
    optimizers = [FusedAdamW(each.parameters()) for each in (model, resident)]
    for each, optimizer in zip((model, resident), optimizers, strict=True):
        train(each, optimizer, "cuda")

    class Reading(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield model.head.weight.sum()

    loader = torch.utils.data.DataLoader(Reading(), num_workers=1, multiprocessing_context="fork")
    with pytest.raises(RuntimeError, match="forked from"):
        next(iter(loader))
    for each, optimizer in zip((model, resident), optimizers, strict=True):
        train(each, optimizer, "cuda")
    assert_alike(model, resident)
