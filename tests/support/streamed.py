"""Models of many builds, each trained with its weights on the host beside a resident twin."""

import contextlib
import copy
import functools

import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from fused_optim import offload_weights
from fused_optim._tensors import guards
from fused_optim._weights import modules
from harness import assert_same

WIDTH, WORDS = 64, 96
CHECKPOINTS = {
    "plain": lambda function, *inputs: function(*inputs),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "non-reentrant": functools.partial(checkpoint, use_reentrant=False),
}


class Layer(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(width), nn.Linear(width, 2 * width)
        self.down, self.gain = nn.Linear(2 * width, width), nn.Parameter(torch.rand(width))

    def inner(self, x):
        return self.gain * self.down(functional.gelu(self.up(self.norm(x))))

    def forward(self, x):
        return x + self.inner(x)


class Net(nn.Module):
    """It takes words, and returns its loss."""

    layer = Layer

    def __init__(self, through="plain", width=WIDTH, depth=4):
        super().__init__()
        self.through, self.embedding = CHECKPOINTS[through], nn.Embedding(WORDS, width)
        self.layers = nn.ModuleList(self.layer(width) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, WORDS, bias=False)
        self.adjust()

    def adjust(self):
        pass

    def body(self, x):
        for layer in self.layers:
            x = self.through(layer, x)
        return x

    def logits(self, x):
        return self.head(x)

    def forward(self, words):
        logits = self.logits(self.norm(self.body(self.embedding(words))))
        return functional.cross_entropy(logits.flatten(0, 1).float(), words.flatten())


class Tied(Net):
    def adjust(self):
        self.head.weight = self.embedding.weight
        self.layers[2].up.weight = self.layers[0].up.weight


class Changing(Net):
    """Blocks run twice or not at all, and in another order on each call."""

    calls = 0

    def body(self, x):
        self.calls += 1
        for at in [(0, 1, 1, 3), (3, 0, 1, 0), (1,)][self.calls % 3]:
            x = self.through(self.layers[at], x)
        return x


class TwoStacks(Net):
    def adjust(self):
        self.others = nn.Sequential(Layer(), nn.Tanh(), Layer())
        self.nested = nn.ModuleList([nn.ModuleList([Layer(), Layer()])])

    def body(self, x):
        x = super().body(x) + self.through(self.others, x)
        return self.nested[0][1](self.nested[0][0](x))


class WithBuffers(Net):
    def adjust(self):
        self.batch_norm = nn.BatchNorm1d(WIDTH)
        self.register_buffer("shift", torch.rand(WIDTH), persistent=False)

    def body(self, x):
        return self.batch_norm(super().body(x + self.shift).mT).mT


class ParentReads(Net):
    def adjust(self):
        self.start = nn.Parameter(torch.rand(WIDTH))
        self.scales = nn.ParameterList([torch.rand(WIDTH), torch.rand(WIDTH)])

    def body(self, x):
        x = x + self.start + torch.ones((), device=next(self.parameters()).device)[None]
        for layer in self.layers:
            x = x + self.through(layer.inner, x) * self.scales[1]
        return x

    def logits(self, x):
        return x @ self.head.weight.T + x @ self.embedding.weight.T


class CheckpointsInside(Net):
    class layer(Layer):
        def forward(self, x):
            return x + self.through(self.inner, x)

    def adjust(self):
        for layer in self.layers:
            layer.through = self.through

    def body(self, x):
        return functools.reduce(lambda y, layer: layer(y), self.layers, x)


class WritesItsWeights(Net):
    class layer(Layer):
        def forward(self, x):
            self.gain.data.clamp_(0.25, 0.75)
            self.up.bias.data = self.up.bias.data.clamp(min=0)
            return super().forward(x)

    def adjust(self):
        self.embedding.max_norm = 4.0

    def logits(self, x):
        late = self.head.weight
        x = self.layers[0](x)
        late.data.clamp_(-0.1, 0.1)
        return self.head(x)


class Adapted(Net):
    """Most of it is frozen, as under LoRA."""

    def adjust(self):
        for layer in self.layers:
            layer.requires_grad_(False).gain.requires_grad_()
        self.head.requires_grad_(False)


class Standard(Net):
    """torch's own modules that use their weights in unusual ways."""

    def adjust(self):
        self.attention = nn.TransformerEncoderLayer(WIDTH, 4, WIDTH, 0.0, batch_first=True)
        self.filter = nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last)
        nn.utils.parametrizations.weight_norm(self.layers[1].down)

    def body(self, x):
        x = self.through(self.attention, super().body(x))
        return self.filter(x.unflatten(0, (-1, 2))).flatten(0, 1)


class OddWeights(Net):
    """Its weights have unusual shapes, layouts and dtypes."""

    def adjust(self):
        values = {
            "empty": torch.zeros(0),
            "single": torch.tensor(0.5),
            "transposed": torch.randn(3, WIDTH).t(),
            "gapped": torch.randn(2 * WIDTH)[::2],
            "unaligned": torch.randn(WIDTH + 1).bfloat16()[1:],
            "narrow": torch.randn(WIDTH).half(),
            "wide": torch.randn(WIDTH).double(),
            "whole": torch.arange(WIDTH) % 3,
        }
        self.odd = nn.ParameterDict(
            {key: nn.Parameter(each, each.is_floating_point()) for key, each in values.items()}
        )

    def body(self, x):
        odd = self.odd
        shift = odd.empty.sum() + odd.transposed[:, 1] + odd.gapped + odd.unaligned + odd.narrow
        return super().body(x * odd.single + shift + odd.wide.float() + odd.whole)


BUILDS = [
    *(Net, Tied, Changing, TwoStacks, WithBuffers, ParentReads, CheckpointsInside),
    *(WritesItsWeights, Adapted, Standard, OddWeights),
]


def pair(model, device, **options):
    """The model with its weights on the host, and a resident copy."""
    resident = copy.deepcopy(model).to(device)
    return offload_weights(model, device, **options), resident


def batch(device, seed=0, shape=(4, 8)):
    return torch.randint(WORDS, shape, generator=torch.Generator().manual_seed(seed)).to(device)


def gradients(model):
    return {name: param.grad for name, param in model.named_parameters()}


def assert_alike(model, resident):
    assert_same(gradients(model), gradients(resident))
    assert_same(model.state_dict(), resident.state_dict())
    assert all(param.is_cpu for param in model.parameters())


def train(model, optimizer, device, steps=3, micro_batches=2, first=0):
    losses = []
    for step in range(first, first + steps):
        for at in range(micro_batches):
            losses.append(loss := model(batch(device, 10 * step + at)))
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return [loss.item() for loss in losses]


@contextlib.contextmanager
def fetches_of(model):
    """Gives a list, which gets the name of each weight that is fetched."""
    names = {id(param): name for name, param in model.named_parameters()}
    copies, fetched = modules.streamer_of(model)._copies, []
    fetch = copies._fetch

    def spy(weights):
        fetched.extend(names[id(each.param)] for each in weights if each not in copies._copies)
        fetch(weights)

    copies._fetch = spy
    try:
        yield fetched
    finally:
        del copies._fetch


class NoHostArithmetic(TorchDispatchMode):
    """On a CPU it raises where a GPU would, if a host weight is used for anything but a copy."""

    def __init__(self, model):
        super().__init__()
        self.addresses = {guards.lift(param).data_ptr() for param in model.parameters()} - {0}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = (t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor))
        if op._opname not in ("copy_", "detach", "empty_like", "as_strided", "split"):
            assert self.addresses.isdisjoint(tensor.data_ptr() for tensor in tensors), op
        return op(*args, **(kwargs or {}))
