"""How far Muon's 16-bit iteration is from a float64 one, on matrices that can show instability.

A Gaussian matrix cannot: its singular values are all alike.
"""

import functools

import pytest
import torch

import reference
from fused_optim import _C, FusedAdamW, FusedMuon
from fused_optim._runtime import libraries
from harness import ROOT, assert_same

pytestmark = pytest.mark.cublas

USUAL = (3.4445, -4.775, 2.0315)
SPECTRA = {
    "equal": torch.ones_like,
    "inverse root": lambda k: k**-0.5,
    "inverse": lambda k: 1 / k,
    "inverse square": lambda k: k**-2,
    "exponential": lambda k: (-k / 20).exp(),
    "rank 1": lambda k: (k == 1).double(),
    "rank 8 and a floor": lambda k: (k <= 8) + 0.001,
}
on_a_gpu = functools.partial(pytest.param, marks=pytest.mark.cuda)
SYMMETRIC = pytest.param("symmetric", marks=[pytest.mark.cuda, pytest.mark.vendor_libraries])


@pytest.fixture(params=["cpu16", "cpu32", on_a_gpu("cublas"), SYMMETRIC])
def multiplier(request, monkeypatch):
    """A device, once for each way in which it can multiply."""
    monkeypatch.setattr(libraries, "multiplies_in_float32", lambda: request.param == "cpu32")
    if request.param == "symmetric" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    uses = _C.SymmetricKernelUse
    _C.use_symmetric_kernel(uses.ALWAYS if request.param == "symmetric" else uses.NEVER)
    yield "cpu" if request.param.startswith("cpu") else "cuda"
    _C.use_symmetric_kernel(uses.WHERE_IT_GAINS)


def with_spectrum(name, rows, columns, device):
    side = min(rows, columns)
    u, v = (torch.randn(size, side).to(device, torch.float64) for size in (rows, columns))
    values = SPECTRA[name](torch.arange(1, side + 1, dtype=torch.float64, device=device))
    return (torch.linalg.qr(u).Q * values @ torch.linalg.qr(v).Q.T).float()


def rounds_of(**options):
    optimizer = FusedMuon([torch.zeros(1, 1)], **options)
    return _C.MUON.matrix_options(optimizer.param_groups[0], optimizer.defaults, 0).rounds


def directions(grads, **options):
    """What one step with no momentum makes of each gradient."""
    params = [torch.zeros_like(grad) for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    FusedMuon(params, lr=1.0, weight_decay=0.0, momentum=0.0, **options).step()
    return [-param / reference.muon_gain(*param.shape) for param in params]


def in_bfloat16(grad, rounds):
    """The iteration with torch's roundings, which torch has only for one triple of coefficients."""
    x = grad.bfloat16() if grad.shape[0] <= grad.shape[1] else grad.bfloat16().T
    x = (x / x.norm()).float()
    for a, b, c in rounds:
        gram = (x @ x.T).bfloat16().float()
        factor = (b * gram + c * gram @ gram).bfloat16().float()
        x = (a * x + factor @ x).bfloat16().float()
    return x if grad.shape[0] <= grad.shape[1] else x.T


def torchs(grad, rounds):
    if grad.is_cpu or any(each != rounds[0] for each in rounds):  # slow on some CPUs
        return in_bfloat16(grad, rounds)
    param = torch.zeros_like(grad)
    param.grad = grad
    torch.optim.Muon([param], 1.0, 0.0, 0.0, True, rounds[0], ns_steps=len(rounds)).step()
    return -param / reference.muon_gain(*param.shape)


def distance(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())


def assert_accurate(grads, **options):
    rounds = rounds_of(**options)
    for grad, ours in zip(grads, directions(grads, **options), strict=True):
        exact = reference.orthogonalized(grad.double(), rounds)
        assert distance(ours, exact) < max(1.5 * distance(torchs(grad, rounds), exact), 0.025)


@pytest.mark.parametrize("coefficients", [USUAL, "polar_express"], ids=["usual", "polar_express"])
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_on_decaying_and_low_rank_spectra(multiplier, spectrum, coefficients):
    shapes = [(128, 512), (400, 128)]
    if multiplier == "cuda":
        shapes += [(1024, 4096), (2048, 768), (1000, 1200), (512, 512)]
    grads = [with_spectrum(spectrum, *shape, multiplier) for shape in shapes]
    assert_accurate(grads, ns_coefficients=coefficients)


@pytest.mark.parametrize(
    "options",
    [
        *({"ns_steps": count} for count in (1, 2, 3, 4, 6, 10)),
        *({"ns_steps": count, "ns_coefficients": "polar_express"} for count in (3, 6, 9)),
        {"ns_steps": 12, "ns_coefficients": (1.5, -0.5, 0.0)},
        {"ns_steps": 9, "ns_coefficients": (2.0, -1.5, 0.5)},
        {"ns_coefficients": [USUAL] * 3 + [(2.0, -1.5, 0.5)] * 2},
        {"ns_steps": 3, "ns_coefficients": (30.0, 0.0, 0.0)},  # beyond float16's range
        {"ns_coefficients": [USUAL, *[(0.01, 0.0, 0.0)] * 4]},  # below it
        {"ns_steps": 6, "ns_coefficients": (3.0, -3.2, 1.2)},
    ],
    ids=str,
)
def test_with_other_rounds(multiplier, options):
    shape = (128, 512) if multiplier == "cpu" else (512, 2048)
    assert_accurate([with_spectrum(name, *shape, multiplier) for name in SPECTRA], **options)


@pytest.mark.parametrize(
    ("options", "stretches"),
    [
        ({}, [2, 3]),
        ({"ns_coefficients": "polar_express"}, [2, 3]),
        ({"ns_steps": 6}, [3, 3]),
        ({"ns_steps": 7}, []),
        ({"ns_coefficients": (3.4445, -4.775, 3.0)}, []),  # it diverges
        ({"ns_coefficients": (3.0, -3.5, 0.0)}, []),  # it changes signs
        ({"ns_coefficients": (2.0, -1.5, 0.5)}, []),
    ],
    ids=str,
)
def test_the_gram_form_restarts_or_is_left_out(options, stretches):
    assert _C.stable_stretches(rounds_of(**options)) == stretches


def test_polar_express_takes_singular_values_to_1():
    def ends(count):
        values = torch.logspace(-2.5, 0, 200, dtype=torch.float64)
        for a, b, c in rounds_of(ns_coefficients="polar_express", ns_steps=count):
            values = a * values + b * values**3 + c * values**5
        return values

    assert (ends(5) - 1).abs().max() < 0.16
    assert (ends(9) - 1).abs().max() < 1e-6


@pytest.mark.slow
def test_on_momenta_from_training(multiplier, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    from corpus import Corpus, python_reference
    from gpt import GPT

    width, steps = (128, 20) if multiplier == "cpu" else (512, 100)
    corpus, model = Corpus(python_reference(), 32, multiplier), GPT(2, width, 32).to(multiplier)
    optimizer, generator = FusedAdamW(model.parameters(), betas=(0.95, 0.95)), torch.Generator()
    for _ in range(steps):
        optimizer.zero_grad()
        model(corpus.sample(8, generator)).backward()
        optimizer.step()
    momenta = [optimizer.state[p]["exp_avg"] for p in model.blocks.parameters() if p.ndim == 2]
    assert_accurate(momenta)
    assert_accurate(momenta, ns_coefficients="polar_express")


@pytest.mark.parametrize("shape", [(128, 512), (48, 48)], ids=str)
@pytest.mark.parametrize("power", [-110, -70, -20, 20, 70, 124])
def test_no_finite_gradient_overflows_or_vanishes(multiplier, shape, power):
    grad = torch.randn(shape, device=multiplier).bfloat16().float()
    grad[grad.abs() < 2**-10] = 0
    assert_same(*(directions([grad * scale], eps=0.0) for scale in (1.0, 2.0**power)))


@pytest.mark.parametrize("norm", [1e-8, 1e-12, 1e-25])
def test_a_direction_far_below_eps_is_still_followed(multiplier, norm):
    grad = torch.randn(128, 512, device=multiplier)
    grad *= norm / grad.norm()
    exact = reference.orthogonalized(grad.double(), [USUAL] * 5)
    assert distance(directions([grad])[0], exact) < 0.025


def test_a_zero_gradient_moves_nothing_even_without_eps(multiplier):
    zeros = [torch.zeros(shape, device=multiplier) for shape in ((128, 512), (5, 7))]
    assert_same(directions(zeros, eps=0.0), zeros)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("count", "shape"),
    [
        (1, (256, 256)),
        (3, (264, 1000)),  # the last tile and the last terms are ragged
        (3, (1000, 264)),
        (2, (520, 520)),
        (70, (256, 320)),  # more tiles than clusters
        (30, (1536, 768)),
        (2, (260, 1024)),  # rows that the copy engine cannot take
        (2, (512, 1028)),
    ],
    ids=str,
)
@pytest.mark.parametrize("multiplier", ["cublas", SYMMETRIC], indirect=True)
def test_every_element_of_the_symmetric_products(multiplier, count, shape):
    grads = list(torch.randn(count, *shape, device=multiplier))
    results = directions(grads)
    assert_same(directions(grads), results)
    for grad, result in zip(grads, results, strict=True):
        errors = result - (exact := reference.orthogonalized(grad.double(), [USUAL] * 5))
        # A result that is not exactly symmetric would pass the looser bound of the usual form.
        # A portable build multiplies in bfloat16, and so always takes the usual form.
        is_gram_form = max(shape) > 1.5 * min(shape) and not _C.GPU_IS_PORTABLE
        for dim in (0, 1):
            worst = (errors.norm(dim=dim) / exact.norm(dim=dim)).max()
            assert worst < (0.006 if is_gram_form else 0.05)
