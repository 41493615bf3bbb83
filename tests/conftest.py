import collections
import gc
import os
import random
import re
import shutil
import signal

import hypothesis
import pytest
import torch

import host_offload
import late_steps
from fused_optim import _C
from fused_optim._backward import buckets
from fused_optim._runtime import admission
from fused_optim._state import staging
from harness import ISAS, KINDS, MODES, WEIGHTS, Kind

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
# The tests that run whole programs as a user does. Each of them is marked `lengthy`.
LENGTHY = re.compile(
    r"project/test_commands.py::.*(example|benchmark_prints)"
    r"|project/test_docs.py::.*(recipe|sharding_page)"
    r"|sharding/test_sharded_trainer.py|integrations/test_(trainer_subclasses|torchtitan).py"
)


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="run the tests marked soak at full length")
    parser.addoption("--quick", action="store_true", help="run a few cases of each fast test")
    parser.addoption(
        "--shard", default="0/1", metavar="I/N", help="run every Nth test from the Ith"
    )


def pytest_itemcollected(item):
    if LENGTHY.search(item.nodeid) or item.get_closest_marker("huge"):
        item.add_marker("lengthy")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    first, stride = map(int, config.getoption("--shard").split("/"))
    items[:] = (quick_subset(items) if config.getoption("--quick") else items)[first::stride]


def quick_subset(items):
    """Up to five cases of each test that starts no other program, compiler or framework."""
    cases = collections.defaultdict(list)
    left_out = {"compiler", "lengthy", "slow", "soak"} | (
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
    if item.get_closest_marker("cuda"):
        gc.collect()  # an earlier test's tensors, freed later, would distort a test of GPU memory
    if item.get_closest_marker("hip") and _C.GPU_PLATFORM != "HIP":
        assert item.config.option.markexpr != "hip", "this is not a HIP build"
        pytest.skip("needs the HIP build: make hip")
    if item.get_closest_marker("vendor_libraries") and _C.GPU_IS_PORTABLE:
        pytest.skip("a portable build has neither cuBLAS nor the symmetric kernel")


@pytest.fixture(autouse=True, scope="session")
def _kernel_cache(tmp_path_factory):
    """It starts empty. The workers of one run share it, so that each rule is compiled once."""
    own = tmp_path_factory.getbasetemp()
    of_the_run = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSED_OPTIM_CACHE_DIR", str(of_the_run / "kernels"))
        yield


@pytest.fixture(autouse=True, scope="module")
def _freeze_imports():
    """Hides all that has been imported from the garbage collector, which is slow to scan it."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def set_default_dtype():
    """torch's function, undone after the test."""
    before = torch.get_default_dtype()
    yield torch.set_default_dtype
    torch.set_default_dtype(before)


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    return request.param


@pytest.fixture
def guarding(monkeypatch):
    """Lets a torch without CUDA guard tensors too, though it cannot make a stray read raise."""
    if not hasattr(torch._C, name := "_set_storage_access_error_msg"):
        monkeypatch.setattr(torch._C, name, lambda *_: None, raising=False)


@pytest.fixture
def gate(monkeypatch, guarding):
    """Holds back the hidden steps of weights on the host."""
    yield (made := late_steps.Gate(monkeypatch))
    made.open()


@pytest.fixture
def after_the_self_check():
    """Runs a portable build's self-check now, so that the test does not count its GPU memory."""
    admission.admit(torch.cuda.current_device())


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
def cpu_offloads():
    with host_offload.offloading_cpu_parameters():
        yield


@pytest.fixture(params=["inward", "outward"])
def late_copies(request, monkeypatch):
    monkeypatch.setattr(host_offload, "LATE", {request.param})


@pytest.fixture(autouse=True)
def _presets_offload_without_a_gpu(request):
    """A class that offloads does so with CPU parameters too, through copies in host memory."""
    callspec = getattr(request.node, "callspec", None)
    kind = callspec and callspec.params.get("kind")
    if isinstance(kind, Kind) and kind.offloads and not request.node.get_closest_marker("cuda"):
        request.getfixturevalue("cpu_offloads")


@pytest.fixture
def offloading(device, request):
    """A device whose parameters are offloaded. The CPU's go through copies in host memory."""
    if device == "cpu":
        request.getfixturevalue("cpu_offloads")
    return device


@pytest.fixture(params=["cpu", "gpu"], ids="on_{}".format)
def compute(request, small_chunks):
    """A value of offload_compute."""
    return request.param


@pytest.fixture
def small_chunks(monkeypatch):
    """Offload's chunks become so small that a test's tensors need many."""
    monkeypatch.setattr(staging, "CHUNK_BYTES", dict.fromkeys(staging.CHUNK_BYTES, 1 << 15))
    monkeypatch.setattr(staging, "_host_rings", type(staging._host_rings)())


@pytest.fixture
def before_each_ring(monkeypatch):
    """Takes a function to call when offload asks for its buffers, midway through a step."""
    ring = staging.Staging.ring
    return lambda action: monkeypatch.setattr(
        staging.Staging, "ring", lambda *arguments: (action(), ring(*arguments))[1]
    )


@pytest.fixture
def ctrl_c():
    """A process started in the background inherits SIGINT as ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "SMALLEST_BYTES", 1)


@pytest.fixture(params=[name for name in MODES if "offload" not in name])
def precision(request):
    """A mode that leaves it to the test where the state lives."""
    return request.param


@pytest.fixture(params=MODES)
def mode(request):
    if "offload" in MODES[request.param][1]:
        request.getfixturevalue("cpu_offloads")
        request.getfixturevalue("small_chunks")
    return request.param


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=str)
def dtype(request):
    return request.param


@pytest.fixture(params=WEIGHTS)
def weights(request):
    """A dtype, and the options that give it its default rounding or torch's."""
    return WEIGHTS[request.param]


@pytest.fixture
def fresh_accelerate():
    state = pytest.importorskip("accelerate.state")

    def reset():
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()

    reset()
    yield
    reset()
