"""Shows that an optimizer's time is linear in its tensors: the columns should be much alike."""

import argparse
import time
from collections.abc import Callable

import torch

import fused_optim


def microseconds_per_tensor(count: int, device: torch.device) -> dict[str, float]:
    params = [torch.ones(4, device=device) for _ in range(count)]
    for param in params:
        param.grad = param.clone()
    times = {}

    def timed(name: str, call: Callable[[], object]) -> object:
        start = time.perf_counter()
        result = call()
        fused_optim.device.get_torch_device().synchronize()
        times[name] = 1e6 * (time.perf_counter() - start) / count
        return result

    optimizer = timed("construction", lambda: fused_optim.FusedAdamW(params, max_grad_norm=1.0))
    for name in ("first step", "second step", "later steps"):
        timed(name, optimizer.step)
    timed("save and load", lambda: optimizer.load_state_dict(optimizer.state_dict()))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[40_000, 400_000], help="of tensors")
    counts = parser.parse_args().counts
    if min(counts) < 1:
        parser.error("each count must be at least 1")
    device = torch.device(fused_optim.device.get_device_name())
    microseconds_per_tensor(10, device)  # imports and loads what the first call needs
    columns = [microseconds_per_tensor(count, device) for count in counts]
    print(f"{f'µs a tensor on {device}':<22}", *(f"{count:>9,}" for count in counts))
    for name in columns[0]:
        print(f"{name:<22}", *(f"{column[name]:>9.2f}" for column in columns))


if __name__ == "__main__":
    main()
