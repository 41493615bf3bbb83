"""Forward and backward with the weights on the host give what a resident model gives."""

import collections
import copy
import gc
import itertools
import threading
import time
import types
import weakref

import pytest
import torch
from torch import nn

import late_queues
from fused_optim import FusedAdamW, offload_weights
from fused_optim._runtime import links
from fused_optim._tensors import guards
from fused_optim._weights import modules, saved
from harness import assert_same
from streamed import (
    BUILDS,
    CHECKPOINTS,
    WIDTH,
    Adapted,
    Layer,
    Net,
    NoHostArithmetic,
    Tied,
    assert_alike,
    batch,
    fetches_of,
    gradients,
    pair,
    train,
)

each_checkpointing = pytest.mark.parametrize("through", CHECKPOINTS)
each_build = pytest.mark.parametrize("build", BUILDS, ids=lambda build: build.__name__)


def accumulate(models, device, micro_batches=3, **shape):
    for seed in range(micro_batches):
        losses = [model(batch(device, seed, **shape)) for model in models]
        assert_same(*losses)
        for loss in losses:
            loss.backward()


@each_build
@each_checkpointing
@pytest.mark.parametrize("gpu_bytes", [0, 100_000, None])
def test_the_gradients_are_those_of_a_resident_model(linked, build, through, gpu_bytes):
    accumulate(models := pair(build(through), linked, gpu_bytes=gpu_bytes), linked)
    assert_alike(*models)


@each_build
@each_checkpointing
def test_nothing_is_computed_from_the_hosts_memory(build, through):
    model = offload_weights(build(through), "cpu")
    with NoHostArithmetic(model):
        model(batch("cpu")).backward()


@each_checkpointing
@pytest.mark.parametrize("queue", ["inward", "kernels", "outward"])
def test_any_one_queue_may_fall_behind(device, monkeypatch, through, queue):
    late_queues.delay(monkeypatch, queue)
    monkeypatch.setattr(links, "CHUNK_BYTES", 8192)
    accumulate(models := pair(Tied(through), device), device)
    assert_alike(*models)


@pytest.mark.cuda
@each_checkpointing
def test_at_the_size_of_real_layers(through):
    """A race can leave the loss right."""
    models = pair(Tied(through, width=4096, depth=6).bfloat16(), "cuda")
    accumulate(models, "cuda", shape=(4, 2048))
    assert_alike(*models)


@each_checkpointing
def test_under_autocast(late, through):
    models = pair(Tied(through), late)
    for model in models:
        # torch's cache would give the two uses of a tied weight one cast, and sum them in bfloat16.
        with torch.autocast(late, torch.bfloat16, cache_enabled=False):
            loss = model(batch(late))
        loss.backward()
    assert_alike(*models)


def test_gradients_wider_than_the_weights(late):
    models = pair(Net().bfloat16(), late)
    for param in itertools.chain(*(model.parameters() for model in models)):
        param.grad_dtype = torch.float32
    accumulate(models, late)
    assert_alike(*models)


@pytest.mark.slow
# torch.compile raises and hides this warning itself, for any input that has a history.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated")  # in torch 2.11
@pytest.mark.parametrize("through", ["plain", "non-reentrant"])
@pytest.mark.parametrize("way", ["each before", "each after", "in place", "whole"])
def test_compiled(late, through, way):
    torch.compiler.reset()
    graphs, resident = [], Net(through)

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def compile_each():
        model.layers = nn.ModuleList(torch.compile(each, backend=backend) for each in model.layers)

    model = copy.deepcopy(resident)
    if way == "each before":
        compile_each()
    offload_weights(model, late)
    if way == "each after":
        compile_each()
    for layer in model.layers if way == "in place" else ():
        layer.compile(backend=backend)
    run = torch.compile(model, backend=backend) if way == "whole" else model
    optimizers = [FusedAdamW(each.parameters()) for each in (model, resident.to(late))]
    losses = train(run, optimizers[0], late)
    torch.testing.assert_close(losses, train(resident, optimizers[1], late))
    torch.testing.assert_close(
        list(model.parameters()), list(resident.parameters()), check_device=False
    )
    # torch does not compile a checkpoint in which the graph breaks.
    is_given_up = way == "whole" and through != "plain"
    assert sum("gelu" in graph.code for graph in graphs) == (0 if is_given_up else 1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("gpu_bytes", [0, None])
def test_evaluation_before_and_between_training(late, mode, gpu_bytes):
    models = pair(Tied(), late, gpu_bytes=gpu_bytes)
    for _ in range(2):
        with mode():
            assert_same(*(model.eval()(batch(late)) for model in models))
        accumulate([model.train() for model in models], late, 1)
    assert_alike(*models)


def test_two_forward_passes_and_one_backward_pass_or_two(late):
    models = pair(Net("non-reentrant"), late)
    for model in models:
        (model(batch(late, 0)) * model(batch(late, 1))).backward()
    assert_alike(*models)
    for model in models:
        (loss := model(batch(late))).backward(retain_graph=True)
        loss.backward()
    assert_alike(*models)


def test_a_part_of_the_model_may_be_called_by_itself(late):
    models = pair(Net(), late)
    for model in models:
        x = model.embedding(batch(late))
        model.head(model.layers[1](x)).sum().backward()
    assert_alike(*models)


def test_autograd_grad_gives_the_gradients_and_leaves_grad_alone(late):
    models = pair(Tied(), late)
    assert_same(*(torch.autograd.grad(m(batch(late)), list(m.parameters())) for m in models))
    assert all(param.grad is None for param in models[0].parameters())
    for model in models:
        model(batch(late)).backward(inputs=[model.norm.weight])
    assert_alike(*models)


def test_a_gradient_penalty(late):
    models = pair(Net(), late)
    for model in models:
        first = torch.autograd.grad(model(batch(late)), model.layers[1].gain, create_graph=True)
        first[0].square().sum().backward()
    torch.testing.assert_close(*map(gradients, models), check_device=False)


@pytest.mark.parametrize("gpu_bytes", [0, None])
def test_a_penalty_that_reads_the_parameters_outside_the_model(late, gpu_bytes):
    models = pair(Net(), late, gpu_bytes=gpu_bytes)
    for model, seed in itertools.product(models, range(3)):
        penalty = sum(param.square().sum() for param in model.parameters())
        loss = model(batch(late, seed)) + 1e-3 * penalty
        assert not any(map(guards.wait_of, model.parameters()))  # which only a CUDA torch enforces
        loss.backward()
    torch.testing.assert_close(*map(gradients, models), check_device=False)


def test_hooks_see_and_change_the_gradients(late):
    models, seen = pair(Net(), late), ([], [])
    for model, own in zip(models, seen, strict=True):
        model.head.weight.register_hook(lambda grad: grad * 2)
        model.norm.bias.register_post_accumulate_grad_hook(
            lambda param, own=own: own.append(param.grad.clone())
        )
    accumulate(models, late)
    assert_alike(*models)
    assert_same(*seen)
    assert len(seen[0]) == 3


EDITS = {
    "scale": lambda param: param.grad.mul_(0.5),
    "scale data": lambda param: param.grad.data.mul_(0.5),
    "zero": lambda param: param.grad.zero_(),
    "drop": lambda param: setattr(param, "grad", None),
    "replace": lambda param: setattr(param, "grad", torch.ones_like(param)),
    "replace data": lambda param: setattr(param.grad, "data", torch.ones_like(param)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_gradient_may_be_edited_between_micro_batches(late, edit):
    models = pair(Net(), late)
    for _ in range(2):
        accumulate(models, late, 1)
        for param in itertools.chain(*(model.parameters() for model in models)):
            EDITS[edit](param)
    accumulate(models, late, 1)
    assert_alike(*models)


def test_a_gradient_that_is_kept_follows_accumulation_and_outlives_zero_grad(late):
    models = pair(Net(), late)
    accumulate(models, late, 1)
    kept = [(model.head.weight.grad, model.norm.bias.grad.view(2, -1)) for model in models]
    accumulate(models, late, 2)
    assert_same(*kept)
    for model in models:
        model.zero_grad()
    accumulate(models, late, 1)
    assert_same(*kept)
    assert_alike(*models)


def test_the_gradients_memory_is_used_again(late):
    model = offload_weights(Net(), late)
    optimizer, addresses = FusedAdamW(model.parameters()), []
    for _ in range(3):
        model(batch(late)).backward()
        addresses.append([param.grad.data_ptr() for param in model.parameters()])
        optimizer.step()
        optimizer.zero_grad()
    assert addresses[0] == addresses[1] == addresses[2]


def test_a_sparse_gradient(late):
    model = Net()
    model.embedding.sparse = True
    accumulate(models := pair(model, late), late, 1)
    assert_same(*(model.embedding.weight.grad.to_dense() for model in models))


WRITES = {
    "in place": lambda model, _: model.head.weight.detach().mul_(2),
    "through data": lambda model, _: model.head.weight.data.mul_(2),
    "new data": lambda model, _: setattr(model.head.weight, "data", model.head.weight.data * 2),
    "old alias": lambda model, alias: alias.mul_(2),
    "new parameter": lambda m, _: setattr(m.head, "weight", nn.Parameter(m.head.weight * 2)),
    "load": lambda m, _: m.load_state_dict({k: v * 2 for k, v in m.state_dict().items()}),
    "assign": lambda m, _: m.load_state_dict(
        {k: v * 2 for k, v in m.state_dict().items()}, assign=True
    ),
    "dtype": lambda model, _: model.double(),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("gpu_bytes", [0, None])
def test_no_weight_is_stale_after_a_write(late, write, gpu_bytes):
    models = pair(Net(), late, gpu_bytes=gpu_bytes)
    aliases = [model.head.weight.data if write == "old alias" else None for model in models]
    assert_same(*(model(batch(late)) for model in models))
    for model, alias in zip(models, aliases, strict=True):
        WRITES[write](model, alias)
    accumulate(models, late, 2)
    assert_alike(*models)


def test_a_weight_or_an_activation_that_changes_before_backward_is_an_error(late):
    model = offload_weights(Net(), late)
    loss = model(batch(late))
    model.layers[1].up.weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    for layer in (model.layers[1], model.layers[1].up):
        with layer.register_forward_hook(
            lambda _, inputs, output: output + inputs[0].mul_(2).sum()
        ):
            loss = model(batch(late))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@each_checkpointing
def test_a_forward_pass_that_is_interrupted_leaves_the_model_whole(late, through, ctrl_c):
    models = pair(Net(through), late)
    params = list(models[0].parameters())
    with (
        models[0].layers[2].up.register_forward_hook(lambda *_: ctrl_c()),
        pytest.raises(KeyboardInterrupt),
    ):
        models[0](batch(late))
    assert list(map(id, models[0].parameters())) == list(map(id, params))
    accumulate(models, late)
    assert_alike(*models)


@each_checkpointing
def test_a_backward_pass_that_fails_leaves_the_gradients_that_it_had_made(late, through):
    def fail_here(module, inputs, output):
        output.register_hook(lambda _: 1 / 0)

    models = pair(Net(through), late)
    for model in models:
        first = model.layers[0]
        with model.embedding.register_forward_hook(fail_here), pytest.raises(ZeroDivisionError):
            model(batch(late)).backward()
        assert first.gain.grad is not None
    assert_alike(*models)
    for model in models:
        model.layers[0].gain.data.mul_(2)
    accumulate(models, late)
    assert_alike(*models)


def test_a_second_thread_is_refused_during_a_pass(late):
    model, errors = offload_weights(Net(), late), []

    def call():
        with pytest.raises(RuntimeError) as caught:
            model(batch(late))
        errors.append(caught)

    def meanwhile(*_):
        (thread := threading.Thread(target=call)).start()
        thread.join()

    model.norm.register_forward_hook(meanwhile)
    model(batch(late)).backward()
    assert errors[0].match("one thread at a time")


@each_checkpointing
def test_the_device_holds_only_a_few_blocks(device, monkeypatch, through):
    model = offload_weights(Net(through, depth=12), device)
    live, most, fetch = weakref.WeakSet(), [], links.Link.fetch

    def spy(link, hosts, *after):
        values, arrival = fetch(link, hosts, *after)
        if not after:  # an activation follows its own journey to the host
            live.update(each.untyped_storage() for each in values)
            most.append(sum(each.nbytes() for each in live))
        return values, arrival

    monkeypatch.setattr(links.Link, "fetch", spy)
    for _ in range(2):
        model(batch(device)).backward()
    one = sum(param.nbytes for param in Layer().parameters())
    assert 3 * one <= max(most) < 4 * one
    assert not live


@each_checkpointing
def test_each_weight_is_fetched_once_in_each_direction_and_ahead_of_its_use(device, through):
    model = offload_weights(Net(through, depth=8), device)
    model(batch(device)).backward()
    with fetches_of(model) as fetched:
        model.layers[3].up.register_forward_pre_hook(lambda *_: fetched.append("3 computes"))
        loss = model(batch(device))
        forward, names = fetched[:], [name for name, _ in model.named_parameters()]
        fetched.clear()
        loss.backward()
    assert sorted(forward) == sorted([*names, "3 computes"])
    assert forward.index("layers.5.gain") < forward.index("3 computes")
    # Backward needs no embedding table, and starts with the head that forward has left.
    expected = set(names) - {"embedding.weight", "head.weight"}
    assert sorted(name for name in fetched if name != "3 computes") == sorted(expected)
    if through != "plain":
        assert fetched.index("layers.1.gain") < fetched.index("3 computes")


def test_blocks_that_stay_are_fetched_again_only_once_they_have_changed(device):
    model = offload_weights(Adapted(), device, gpu_bytes=None)
    optimizer = FusedAdamW(model.parameters())
    train(model, optimizer, device, steps=1)
    with fetches_of(model) as fetched:
        train(model, optimizer, device, steps=1, micro_batches=3)
    assert sorted(fetched) == sorted(n for n, p in model.named_parameters() if p.requires_grad)


def test_frozen_weights_never_travel_back(device, monkeypatch):
    model = offload_weights(Adapted(), device, activations=False)
    sent, send = [], links.Link.send
    monkeypatch.setattr(
        links.Link, "send", lambda *args: sent.append(args[1].nbytes) or send(*args)
    )
    train(model, optimizer := FusedAdamW(model.parameters()), device, steps=1, micro_batches=1)
    trained = [param for param in model.parameters() if param.requires_grad]
    assert sum(sent) == sum(param.nbytes for param in trained)
    assert set(optimizer.state) == set(trained)


@pytest.mark.parametrize("through", ["reentrant", "non-reentrant"])
@pytest.mark.parametrize("activations", [True, False])
def test_the_inputs_of_checkpointed_blocks_leave_the_device(device, through, activations):
    model, inputs = offload_weights(Net(through, depth=6), device, activations=activations), []
    for layer in model.layers[:-1]:
        layer.register_forward_pre_hook(
            lambda _, x: inputs.append(weakref.ref(x[0].untyped_storage()))
        )
    loss = model(batch(device))
    assert [each() is None for each in inputs] == [activations] * 5
    loss.backward()


def test_an_activation_that_every_block_gets_is_sent_once(device, monkeypatch):
    class Biased(Net):
        def body(self, x):
            bias = x.sin()[..., :1].contiguous()
            for layer in self.layers:
                x = self.through(lambda y, b, layer=layer: layer(y) + b, x, bias)
            return x

    left, leave = [], saved.Activation.leave
    monkeypatch.setattr(
        saved.Activation, "leave", lambda *a: (left.append(a[0]._tensor.shape[-1]), leave(*a))
    )
    accumulate(models := pair(Biased("non-reentrant"), device), device, 1)
    assert_alike(*models)
    assert left.count(1) == 1
    assert left.count(WIDTH) >= 4


def test_a_model_that_is_dropped_gives_its_memory_back(device):
    model = offload_weights(Net(), device, gpu_bytes=None)
    train(model, optimizer := FusedAdamW(model.parameters()), device)
    model(batch(device)).backward()
    parts = [weakref.ref(each) for each in (modules.streamer_of(model), *model.parameters())]
    del model, optimizer
    for _ in range(100):  # autograd's thread for a GPU lets go of a graph after backward returns
        gc.collect()
        if not any(part() is not None for part in parts):
            break
        time.sleep(0.01)
    assert not any(part() is not None for part in parts)


class Curious(Net):
    """Its forward does something with the weight of a block, before and after it calls that."""

    before = after = staticmethod(lambda *_: None)

    def forward(self, words):
        self.before(self, self.layers[1])
        loss = super().forward(words)
        self.after(self, next(self.layers[1].parameters()), loss)
        return loss


def hooking(model, layer):
    if not model.seen:
        model.seen.append(0)
        next(layer.parameters()).register_hook(lambda gradient: 2 * gradient)
        next(layer.parameters()).register_post_accumulate_grad_hook(lambda _: model.seen.append(1))


def thawing(model, weight, loss):
    model.layers[1].requires_grad_(True)


USES = {
    "hooks": {"before": hooking},
    "freezing": {"before": lambda _, layer: layer.requires_grad_(False), "after": thawing},
    "assigning": {
        "before": lambda _, layer: setattr(next(layer.parameters()), "requires_grad", False)
    },
    "grad": {
        "after": lambda m, weight, _: m.seen.append(
            weight.grad is not None and weight.grad.cpu().clone()
        )
    },
    "clearing": {"after": lambda _, weight, __: setattr(weight, "grad", None)},
    "autograd.grad": {
        "after": lambda m, weight, loss: m.seen.extend(
            torch.autograd.grad(loss, weight, retain_graph=True)
        )
    },
    "inputs": {"after": lambda _, weight, loss: loss.backward(inputs=[weight], retain_graph=True)},
}


@pytest.mark.parametrize("use", USES)
def test_inside_forward_a_weight_acts_as_the_parameter(late, use):
    models = pair(Curious(), late)
    for model in models:
        vars(model).update(USES[use], seen=[])
    accumulate(models, late)
    assert_alike(*models)
    assert_same(*(model.seen for model in models))


@pytest.mark.parametrize("noticed_by", ["to", "a call"])
def test_a_forward_that_is_replaced_later_finds_the_weights_on_the_device(late, noticed_by):
    def forward(self, words):
        self.seen.append(type(self.head.weight) is nn.Parameter)
        return type(self).forward(self, words)

    models = pair(Net(), late)
    for model in models:
        model.forward, model.seen = types.MethodType(forward, model), []
        model.to(late) if noticed_by == "to" else model(batch(late))
        model.seen.clear()
    accumulate(models, late)
    assert_alike(*models)
    assert [model.seen for model in models] == [[False] * 3, [True] * 3]
    assert_same(copy.deepcopy(models[0])(batch(late)), models[1](batch(late)))


def test_inputs_that_know_how_to_move(device):
    class Encoding(collections.UserDict):
        def to(self, device):
            self.data = {key: value.to(device) for key, value in self.items()}
            return self

    class Reader(nn.Linear):
        def forward(self, features, packed):
            assert packed.batch_sizes.is_cpu
            return super().forward(features["x"]) + super().forward(packed.data)

    model, x = offload_weights(Reader(2, 2), device), torch.ones(3, 2)
    assert model(Encoding(x=x), nn.utils.rnn.pack_sequence([x])).device.type == device


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "transform",
    [lambda m, x: torch.func.jacrev(m)(x), lambda m, x: torch.vmap(m)(x), torch.jit.trace],
)
def test_a_transform_raises_with_the_remedy(device, transform):
    model = offload_weights(nn.Linear(2, 2), device)
    with pytest.raises(RuntimeError, match="without offload_weights"):
        transform(model, x := torch.ones(3, 2, device=device))
    assert model(x).shape == (3, 2)


@pytest.mark.parametrize("is_one_block", [False, True])
def test_the_uses_of_a_weight_are_summed_in_its_grad_dtype(late, is_one_block):
    class Repeating(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(16, 16, dtype=torch.bfloat16)

        def forward(self, x):
            for _ in range(12):
                x = x + self.layer(x).tanh()
            return x.float().square().mean()

    models = pair(Repeating(), late, blocks=Repeating if is_one_block else None)
    x = torch.randn(8, 16, device=late, dtype=torch.bfloat16)
    for model in models:
        for param in model.parameters():
            param.grad_dtype = torch.float32
        model(x).backward()
    assert_same(*([param.grad for param in model.parameters()] for model in models))


@pytest.mark.parametrize("at", [0, 2, 3])
def test_backward_sees_a_write_through_data_after_forward(late, at):
    models = pair(torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4))), late)
    x = torch.randn(4, 8, device=late)
    for model in models:
        loss = model(x).square().sum()
        model[at].weight.data.mul_(0.5)
        loss.backward()
    assert_same(*([param.grad for param in model.parameters()] for model in models))
