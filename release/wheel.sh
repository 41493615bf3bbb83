#!/usr/bin/env bash
# Builds the sdist and, from it, a manylinux wheel for this Python, into dist/.
#
# The toolchain comes from conda-forge: CUDA 12.8, since 13 would shut out drivers older than 580,
# and a compiler with glibc 2.28's headers. The Python that runs this needs build and auditwheel.
set -euo pipefail
cd "$(dirname "$0")/.."

python="${1:?usage: wheel.sh PYTHON}"
toolchain="${TOOLCHAIN:-$PWD/build/toolchain}"
machine="$(uname -m)"
conda_platform="linux-${machine/x86_64/64}"

if [ ! -x "$toolchain/bin/nvcc" ]; then
  conda="$(command -v micromamba || command -v mamba || command -v conda)" || {
    echo "make wheel needs micromamba, mamba or conda on PATH" >&2
    exit 1
  }
  "$conda" create --quiet --yes --prefix "$toolchain" --override-channels --channel conda-forge \
    cuda-nvcc=12.8 cuda-cudart-static=12.8 "gxx_$conda_platform=12" "sysroot_$conda_platform=2.28" \
    patchelf
fi

export CXX="$toolchain/bin/$machine-conda-linux-gnu-g++"
export CUDAHOSTCXX="$CXX" CUDACXX="$toolchain/bin/nvcc" PATH="$PATH:$toolchain/bin"
export CMAKE_CUDA_ARCHITECTURES="$(cat release/architectures)"
# This compiler's C++ library is newer than manylinux's.
export LDFLAGS="-static-libstdc++ -static-libgcc"
export SKBUILD_CMAKE_DEFINE="FUSED_OPTIM_CUDA=ON"

staging="$(mktemp -d)"
trap 'rm -rf "$staging"' EXIT
"$python" -m build --outdir "$staging"

# The compiler adds its own folder to the module's search path.
"$python" -m wheel unpack --dest "$staging/unpacked" "$staging"/*.whl
patchelf --remove-rpath "$staging"/unpacked/*/fused_optim/_C*.so
"$python" -m wheel pack --dest-dir "$staging" "$staging"/unpacked/*

# OpenMP must be torch's own: a second runtime would ignore torch.set_num_threads.
"$python" -m auditwheel repair --exclude libgomp.so.1 --plat "manylinux_2_28_$machine" --only-plat \
  --wheel-dir dist "$staging"/*.whl
cp "$staging"/*.tar.gz dist/
