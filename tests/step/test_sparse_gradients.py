"""Sparse gradients give torch's results, and touch only their own rows where torch's step does."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fused_optim import (
    FusedAdagrad,
    FusedAdamW,
    FusedSGD,
    GradScaler,
    clip_grad_norm_,
    convert,
    offload_weights,
)
from harness import INF, assert_same, clones, parameters, params_of, random, through_a_file

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

PAIRS = [
    (FusedSGD, torch.optim.SGD, {}),
    (FusedSGD, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
    (FusedSGD, torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "maximize": True}),
    (FusedAdagrad, torch.optim.Adagrad, {}),
    (FusedAdagrad, torch.optim.Adagrad, {"lr_decay": 0.5, "initial_accumulator_value": 0.25}),
]


def give_sparse_grads(*optimizers, count=12, sparse_dims=1):
    """With repeated rows. The values are multiples of 1/8, whose sums are exact in any dtype."""
    for params in zip(*map(params_of, optimizers), strict=True):
        shape = params[0].shape
        indices = torch.stack(
            [torch.randint(min(size, 9), (count,)) for size in shape[:sparse_dims]]
        )
        values = torch.randint(-16, 17, (count, *shape[sparse_dims:])) / 8
        for param in params:
            param.grad = torch.sparse_coo_tensor(indices, values.clone(), shape).to(param)


@pytest.mark.parametrize(("count", "sparse_dims"), [(12, 1), (0, 1), (40, 2)])
@pytest.mark.parametrize(("ours", "torchs", "options"), PAIRS)
def test_torchs_results(device, ours, torchs, options, count, sparse_dims):
    params = parameters(device, shapes=[(30, 5), (7, 3, 2)])
    pair = ours(params, lr=0.25, **options), torchs(clones(params), lr=0.25, **options)
    for _ in range(3):
        give_sparse_grads(*pair, count=count, sparse_dims=sparse_dims)
        for optimizer in pair:
            optimizer.step()
    torch.testing.assert_close(*map(params_of, pair))
    assert params[0].grad.is_sparse


@pytest.mark.parametrize(
    "options",
    [
        {"max_grad_norm": 0.5},
        {"weight_decay": 0.125},
        {"ema_decay": 0.5},
        {"statistics": True},
        {"state_dtype": "int8"},
        {"state_dtype": "int4"},
        {"offload": {"compute": "cpu"}},
        {"offload": {"compute": "gpu", "gradients": True}},
    ],
    ids=str,
)
@pytest.mark.parametrize("cls", [FusedSGD, FusedAdagrad])
def test_the_results_of_the_dense_gradient(offloading, cls, dtype, options):
    table = nn.Parameter(random((64, 130), offloading, dtype).T)
    sparse = cls([table, *parameters(offloading, dtype, [(130, 64)])], lr=0.25, **options)
    dense = cls(clones(params_of(sparse)), lr=0.25, **options)
    for _ in range(3):
        give_sparse_grads(sparse, dense)
        for param in params_of(dense):
            param.grad = param.grad.to_dense()
        sparse.step()
        dense.step()
        sparse.load_state_dict(through_a_file(sparse.state_dict()))
    for read in ("master_weight", "state_of", *["ema_weight"] * ("ema_decay" in options)):
        assert_same(*([*map(getattr(each, read), params_of(each))] for each in (sparse, dense)))


class Largest(TorchDispatchMode):
    """The most elements of any dense tensor that an operation makes."""

    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if not (function.is_view or function._schema.is_mutable):
            made = (t for t in tree_leaves(result) if torch.is_tensor(t) and not t.is_sparse)
            self.elements = max([self.elements, *(tensor.numel() for tensor in made)])
        return result


@pytest.mark.parametrize("options", [{}, {"stochastic_rounding": True, "state_dtype": "bf16"}])
@pytest.mark.parametrize("cls", [FusedSGD, FusedAdagrad])
def test_the_other_rows_are_not_touched(device, cls, options):
    (table,) = parameters(device, torch.bfloat16, [(5000, 8)])
    optimizer = cls([table], lr=0.25, max_grad_norm=1.0, **options)
    optimizer.init_state()
    before = table.detach().clone()
    give_sparse_grads(optimizer)
    with Largest() as largest:
        clip_grad_norm_([table], 2.0)
        optimizer.step()
    assert 0 < largest.elements < len(table)  # a GPU's workspace counts too, in bytes
    assert_same(table[9:], before[9:])
    assert not torch.equal(table[:9], before[:9])


class Tables(nn.Module):
    """Autograd gives the two tables' gradients the same values, and sum() repeats one number."""

    def __init__(self, sparse):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.third = (nn.Embedding(20, 4, sparse=sparse) for _ in range(3))
        self.bags, self.head = nn.EmbeddingBag(20, 4, sparse=sparse), nn.Linear(4, 1)

    def forward(self, ids):
        both = self.first(ids) + self.second(ids.flip(1))
        return self.head(both + self.bags(ids)[:, None]).square().sum() + self.third(ids).sum()


IDS = torch.tensor([[1, 2, 2, 7], [7, 7, 0, 19]])


@pytest.mark.parametrize("order", [2.0, 1.0, INF, -INF])
def test_clipping(device, order):
    sparse, dense = Tables(True).to(device), Tables(False).to(device)
    for model in (sparse, dense):
        model(IDS.to(device)).backward()
    norm = clip_grad_norm_(sparse.parameters(), 0.5, order)
    torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(dense.parameters(), 0.5, order))
    assert sparse.first.weight.grad.is_sparse
    grads = ([p.grad.to_dense() for p in model.parameters()] for model in (sparse, dense))
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("way", ["scaled", "in backward", "host weights", "converted"])
def test_real_embeddings_with_accumulation(device, way):
    ours, torchs, ids = Tables(True).to(device), Tables(True).to(device), IDS.to(device)
    if way == "host weights":
        offload_weights(ours, device)
    optimizer = FusedAdagrad(ours.parameters(), lr=0.1)
    if way == "converted":
        optimizer = convert(torch.optim.Adagrad(ours.parameters(), lr=0.1))
    stock, scaler = torch.optim.Adagrad(torchs.parameters(), lr=0.1), GradScaler(device, 4.0)
    for _ in range(3):
        for batch in ids.split(1):
            torchs(batch).backward()
        stock.step()
        scale = scaler.scale if way == "scaled" else lambda loss: loss
        scale(ours(ids[:1])).backward()
        if way == "in backward":
            with optimizer.step_in_backward():
                ours(ids[1:]).backward()
        else:
            scale(ours(ids[1:])).backward()
            (scaler.step(optimizer), scaler.update()) if way == "scaled" else optimizer.step()
        optimizer.zero_grad()
        stock.zero_grad()
    torch.testing.assert_close([*ours.parameters()], [*torchs.parameters()], check_device=False)


def test_a_skipped_step_changes_nothing(device):
    optimizer = FusedAdagrad(params := parameters(device, shapes=[(30, 5)]), skip_nonfinite=True)
    before = clones(params)
    give_sparse_grads(optimizer)
    params[0].grad *= INF
    optimizer.step()
    assert optimizer.step_skipped
    assert_same(params, before)
    assert not optimizer.state[params[0]]["sum"].any()


def test_another_class_names_those_that_can():
    optimizer = FusedAdamW(parameters(shapes=[(30, 5)]))
    give_sparse_grads(optimizer)
    with pytest.raises(RuntimeError, match=r"parameter 0 .* is sparse.*FusedSGD, FusedAdagrad"):
        optimizer.step()
    assert not optimizer.state


def test_torchs_sparse_momentum_is_converted(device):
    params = parameters(device, shapes=[(30, 5)])
    pair = [torch.optim.SGD(each, lr=0.25, momentum=0.5) for each in (params, clones(params))]
    for step in range(4):
        pair[0] = convert(pair[0]) if step == 2 else pair[0]
        give_sparse_grads(*pair)
        for optimizer in pair:
            optimizer.step()
    torch.testing.assert_close(*map(params_of, pair))
