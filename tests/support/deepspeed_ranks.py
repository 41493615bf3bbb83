"""Run by test_trainers.py on each rank: ours as the DeepSpeed engine's client optimizer."""

import functools
import sys

import deepspeed
import pytest
import torch

from fused_optim import CPUAdamW, FusedAdamW, FusedLAMB
from harness import assert_same, leave
from models import Network, batches

HOST_STATE_GPU_UPDATE = torch.cuda.is_available()


def run(cls, zero, first, last, resume=False):
    torch.manual_seed(0)
    model = Network()
    model.unused.requires_grad_(False)
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "gradient_clipping": 0.1,
    }
    trained = [param for param in model.parameters() if param.requires_grad]
    groups = [{"params": trained[:3]}, {"params": trained[3:], "weight_decay": 0.0}]
    engine, *_ = deepspeed.initialize(model=model, optimizer=cls(groups, eps=1e-3), config=config)
    if resume:
        engine.load_checkpoint(sys.argv[1])
    for batch in batches(4)[first:last]:
        engine.backward(engine(batch))
        engine.step()
    engine.save_checkpoint(sys.argv[1], tag="last")
    with deepspeed.zero.GatheredParameters(trained):
        weights = [param.detach().cpu().clone() for param in trained]
    engine.destroy()
    return weights


if __name__ == "__main__":
    # Leaves out a faster all-reduce for CPUs, which takes over a minute to compile.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("nccl" if HOST_STATE_GPU_UPDATE else "gloo")
    stages = [(FusedAdamW, {"stage": stage}) for stage in (0, 2, 3)]
    offload = (CPUAdamW, {"stage": 2, "offload_optimizer": {"device": "cpu"}})
    expected = run(torch.optim.AdamW, {"stage": 0}, 0, 4)
    for setup in [*stages, offload]:
        unbroken, _, resumed = run(*setup, 0, 4), run(*setup, 0, 2), run(*setup, 2, 4, resume=True)
        assert_same(resumed, unbroken)
        torch.testing.assert_close(unbroken, expected)
    for stage in (2, 3):
        with pytest.raises(ValueError, match="flat pieces"):
            run(functools.partial(FusedLAMB, max_grad_norm=None), {"stage": stage}, 0, 1)
    with pytest.raises(ValueError, match="its own gradient_clipping"):
        run(functools.partial(FusedAdamW, max_grad_norm=1.0), {"stage": 2}, 0, 1)
    leave()
