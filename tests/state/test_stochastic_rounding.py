import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import philox
from harness import (
    INF,
    MOMENTUM,
    NAN,
    SGD,
    assert_same,
    clones,
    give_grads,
    in_mode,
    parameters,
    params_of,
    random,
    set_grad,
    step_together,
    twin_of,
)

SEED = 0xFEDCBA9876543210

CURAND_PROGRAM = """
#include <cstdio>
#include <curand_kernel.h>
__global__ void draw(unsigned* out) {
  curandStatePhilox4_32_10_t state;
  curand_init(%dull, 7ull << 32 | 3, threadIdx.x, &state);
  out[threadIdx.x] = curand(&state);
}
int main() {
  unsigned *on_gpu, words[1000];
  cudaMalloc(&on_gpu, sizeof words);
  draw<<<1, 1000>>>(on_gpu);
  if (cudaMemcpy(words, on_gpu, sizeof words, cudaMemcpyDeviceToHost)) return 1;
  for (unsigned word : words) printf("%%u\\n", word);
}
"""


def test_the_tests_philox_gives_the_published_answer():
    counter, key = (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344), (0xA4093822, 0x299F31D0)
    answer = [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]
    assert [int(word) for word in philox.block(counter, key)] == answer


@pytest.mark.cuda
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_tests_philox_is_curands_stream(tmp_path):
    (tmp_path / "draw.cu").write_text(CURAND_PROGRAM % SEED)
    # Where the toolkit has no cuRAND, torch's own dependencies do.
    headers = Path(torch.__file__).parents[1].glob("nvidia/*/include/curand_kernel.h")
    includes = [f"-Xcompiler=-idirafter,{header.parent}" for header in headers]
    subprocess.run(["nvcc", "-arch=native", *includes, "draw.cu"], cwd=tmp_path, check=True)
    drawn = subprocess.check_output([tmp_path / "a.out"], text=True).split()
    assert list(map(int, drawn)) == philox.words(SEED, 7, 3, 1000).tolist()


def rounded(values, bias):
    bits = (values.cpu().view(torch.int32).long() + torch.from_numpy(bias)) >> 16
    return bits.to(torch.int16).view(torch.bfloat16)


@pytest.mark.parametrize("grad_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_weights_and_state_round_by_exactly_that_stream(backend, grad_dtype):
    params = parameters(backend, torch.bfloat16, [(33,), (40_003,)])
    options = {"stochastic_rounding": True, "seed": SEED, "state_dtype": torch.bfloat16}
    optimizer = MOMENTUM(params, **options)
    for step in (1, 2, 3):
        wide = MOMENTUM([param.detach().float() for param in params])
        wide.load_state_dict(optimizer.state_dict())
        for param, twin in zip(params, params_of(wide), strict=True):
            set_grad(param, random(param.shape, backend, grad_dtype))
            twin.grad = param.grad.float()
        optimizer.step()
        wide.step()
        for index, (param, twin) in enumerate(zip(params, params_of(wide), strict=True)):
            words = philox.words(SEED, index, step, len(param))
            assert_same(param, rounded(twin, words % 2**16))
            buffer = optimizer.state[param]["momentum_buffer_bf16v1"]
            assert_same(buffer, rounded(wide.state[twin]["momentum_buffer"], words >> 16))


def test_ten_thousand_small_updates_add_up(device):
    param = torch.ones(4096, dtype=torch.bfloat16, device=device)
    set_grad(param, torch.full((4096,), -1.0, device=device))
    optimizer = SGD([param], lr=1e-4, weight_decay=0.0, stochastic_rounding=True)
    for _ in range(10_000):
        optimizer.step()
    # Each weight's spread is about 0.09, so the mean's is 0.0014.
    assert float(param.float().mean()) == pytest.approx(2.0, abs=0.006)


def test_exact_values_infinity_and_nan_are_left_alone(backend):
    param = torch.tensor([0.0, 1.5, -INF, INF, NAN, -3e38] * 500, device=backend).bfloat16()
    param.view(torch.int16)[4] = -1
    before, param.grad = param.clone(), torch.zeros_like(param)
    SGD([param], weight_decay=0.0, stochastic_rounding=True).step()
    assert_same(param, before)


def test_replicas_agree_whatever_their_torch_seeds_and_only_seed_matters(kind, device):
    params = parameters(device, torch.bfloat16)
    give_grads(params)
    results = []
    for torch_seed, seed in ((1, 0), (2, 0), (1, 1)):
        torch.manual_seed(torch_seed)
        replica = clones(params)
        for param, model in zip(replica, params, strict=True):
            param.grad = model.grad
        before = torch.get_rng_state()
        kind(replica, stochastic_rounding=True, seed=seed).step()
        assert torch.equal(torch.get_rng_state(), before)
        results.append(replica[1])
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])


def test_a_parameter_that_starts_after_a_resume_gets_the_id_it_would_have_had(kind, device):
    unbroken = in_mode(kind, "stochastic", device)
    give_grads(params_of(unbroken)[1:])
    unbroken.step()
    resumed = twin_of(unbroken, kind, "stochastic")
    resumed.load_state_dict(unbroken.state_dict())
    step_together(unbroken, resumed)
    assert_same(resumed, unbroken)
    assert [int(resumed.state[p]["random_id_philoxv1"]) for p in params_of(resumed)] == [1, 0]


@pytest.mark.cuda
def test_graph_replays_draw_afresh_as_eager_steps_do(kind, precision):
    eager = in_mode(kind, precision, "cuda")
    graphed = twin_of(eager, kind, precision)
    step_together(eager, graphed)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphed.step()
    for _ in range(3):
        eager.step()
        graph.replay()
    assert_same(graphed, eager)


def test_a_refused_step_uses_up_no_random_id(kind, device):
    retried = kind(params := parameters(device, torch.bfloat16), stochastic_rounding=True)
    replica = kind(clones(params), stochastic_rounding=True)
    give_grads(params)
    params[-1].grad.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        retried.step()
    step_together(retried, replica)
    assert_same(retried, replica)
