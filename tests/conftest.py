import collections
import random
import shutil
import signal

import hypothesis
import pytest
import torch

from fused_optim import _C, _buckets, _placement, _staging
from harness import ISAS, KINDS, MODES

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="run the tests marked soak at full length")
    parser.addoption("--quick", action="store_true", help="run a few cases of each fast test")
    parser.addoption(
        "--shard", default="0/1", metavar="I/N", help="run every Nth test from the Ith"
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    first, stride = map(int, config.getoption("--shard").split("/"))
    items[:] = (quick_subset(items) if config.getoption("--quick") else items)[first::stride]


def quick_subset(items):
    """Up to five cases of each test that starts no other program, compiler or framework."""
    cases = collections.defaultdict(list)
    left_out = {"compiler", "huge", "slow", "soak"} | (
        set() if torch.cuda.is_available() else {"cuda"}
    )
    for item in items:
        calls_out = {"python", "torchrun", "importorskip"} & set(item.function.__code__.co_names)
        if not calls_out and not left_out & {marker.name for marker in item.iter_markers()}:
            cases[item.function].append(item)
    return [
        case for each in cases.values() for case in random.Random(0).sample(each, min(5, len(each)))
    ]


@pytest.fixture
def length(request):
    """Picks the short form of a soak test, or with --soak the long one."""
    return lambda short, long: long if request.config.getoption("--soak") else short


def pytest_runtest_setup(item):
    if item.get_closest_marker("compiler") and not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="session")
def _kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSED_OPTIM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    return request.param


@pytest.fixture(params=[*ISAS, CUDA])
def backend(request, monkeypatch):
    """A device name, once for each set of kernels that this machine can run."""
    if request.param == "cuda":
        return "cuda"
    monkeypatch.setenv("FUSED_OPTIM_CPU_ISA", request.param)
    return "cpu"


@pytest.fixture(params=KINDS, ids=str)
def kind(request):
    return request.param


@pytest.fixture
def offloading(device, monkeypatch):
    """A device whose parameters are offloaded. The CPU's go through copies in host memory."""
    monkeypatch.setattr(_placement, "OFFLOADS_CPU_PARAMETERS", device == "cpu")
    yield device
    _C.delay_host_copies(0, 0)


@pytest.fixture(params=["cpu", "gpu"], ids="on_{}".format)
def compute(request, monkeypatch):
    """A value of offload_compute, with chunks so small that a test's tensors need many."""
    monkeypatch.setattr(_staging, "CHUNK_BYTES", dict.fromkeys(_staging.CHUNK_BYTES, 1 << 15))
    monkeypatch.setattr(_staging, "_host_rings", type(_staging._host_rings)())
    return request.param


@pytest.fixture
def ctrl_c():
    """A process started in the background inherits SIGINT as ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def small_buckets(monkeypatch):
    monkeypatch.setattr(_buckets, "SMALLEST_BYTES", 1)


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=str)
def dtype(request):
    return request.param
