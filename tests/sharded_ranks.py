"""Run by test_sharding.py on each of two ranks."""

import copy

import pytest
import torch
import torch.distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from fused_optim import clip_grad_norm_
from harness import ELEMENTWISE, LAMB, assert_same, give_grads, parameters


def main():
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)

    def shard(tensor):
        return distribute_tensor(tensor.detach().clone(), mesh, [Shard(0)])

    def give_both_grads():
        give_grads(whole)
        for param, model in zip(sharded, whole, strict=True):
            param.grad = shard(model.grad)

    for kind in ELEMENTWISE:
        whole = parameters(shapes=[(5, 3), (1, 4)])  # uneven shards, and an empty one
        sharded = [torch.nn.Parameter(shard(param)) for param in whole]
        plain, optimizer = kind(whole), kind(sharded)
        for _ in range(3):
            give_both_grads()
            plain.step()
            optimizer.step()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        for param, model in zip(sharded, whole, strict=True):
            assert_same(param.full_tensor(), model)
            assert optimizer.state[param]["step"] == 3
            for key in kind.buffers:
                buffer = optimizer.state[param][key]
                assert isinstance(buffer, DTensor)
                assert buffer.placements == param.placements
                assert_same(buffer.full_tensor(), plain.state[model][key])

    narrow = [torch.nn.Parameter(shard(param.bfloat16())) for param in whole]
    wide = [param.full_tensor().detach().float() for param in narrow]
    with_master, plain = kind(narrow, master_weights=True), kind(wide)
    for param, model in zip(narrow, wide, strict=True):
        param.grad, model.grad = torch.ones_like(param), torch.ones_like(model)
    with_master.step()
    plain.step()
    assert_same([with_master.master_weight(param).full_tensor() for param in narrow], wide)
    assert isinstance(with_master.state[narrow[0]]["master_low16v1"], DTensor)
    with pytest.raises(NotImplementedError, match="cannot be resharded"):
        kind(narrow, state_dtype=torch.int8)

    for optimizer in (LAMB(sharded, max_grad_norm=None), kind(sharded, max_grad_norm=1.0)):
        with pytest.raises(NotImplementedError, match="DTensor"):
            optimizer.step()
    norm = clip_grad_norm_(sharded, 1.0).full_tensor()
    torch.testing.assert_close(norm, clip_grad_norm_(whole, 1.0))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
