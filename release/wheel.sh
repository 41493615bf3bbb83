#!/usr/bin/env bash
# Builds the sdist and, from it, a manylinux wheel for each Python, into dist/.
# usage: wheel.sh TOOLS PYTHON...
#
# TOOLS is a Python that has build, auditwheel and wheel. The toolchain comes from conda-forge:
# CUDA 12.8, since 13 would shut out drivers older than 580, and a compiler with glibc 2.28's headers.
set -euo pipefail
cd "$(dirname "$0")/.."

tools="${1:?usage: wheel.sh TOOLS PYTHON...}"
toolchain="${TOOLCHAIN:-$PWD/build/toolchain}"
machine="$(uname -m)"
conda_platform="linux-${machine/x86_64/64}"

if [ ! -x "$toolchain/bin/ccache" ]; then
  tools/conda_create.sh "$toolchain" cuda-nvcc=12.8 cuda-cudart-static=12.8 \
    "gxx_$conda_platform=12" "sysroot_$conda_platform=2.28" patchelf ccache
fi

export CXX="$toolchain/bin/$machine-conda-linux-gnu-g++"
export CUDAHOSTCXX="$CXX" CUDACXX="$toolchain/bin/nvcc" PATH="$PATH:$toolchain/bin"
CMAKE_CUDA_ARCHITECTURES="$(cat release/architectures)"
export CMAKE_CUDA_ARCHITECTURES
# This compiler's C++ library is newer than manylinux's.
export LDFLAGS="-static-libstdc++ -static-libgcc"
export SKBUILD_CMAKE_DEFINE="FUSED_OPTIM_CUDA=ON"
# The kernels take most of the time, and are the same for every Python. The cache knows them again
# only if they are at the same path.
export CMAKE_CUDA_COMPILER_LAUNCHER=ccache CMAKE_CXX_COMPILER_LAUNCHER=ccache
export CCACHE_DIR="$toolchain/ccache"
staging="$PWD/build/staging"

rm -rf "$staging"
"$tools" -m build --sdist --outdir "$staging"
mkdir "$staging/source"
tar --extract --strip-components=1 --directory "$staging/source" --file "$staging"/*.tar.gz

for python in "${@:2}"; do
  rm -rf "$staging"/{cmake,built,unpacked}
  "$python" -m pip wheel --quiet --no-deps --wheel-dir "$staging/built" "$staging/source" \
    --config-settings build-dir="$staging/cmake" --log "$staging/build.log"
  # When ptxas has to make a kernel slower, it prints this message but does not fail.
  if grep "Potential Performance Loss" "$staging/build.log"; then exit 1; fi

  # The compiler adds its own folder to the module's search path.
  "$tools" -m wheel unpack --dest "$staging/unpacked" "$staging"/built/*.whl
  patchelf --remove-rpath "$staging"/unpacked/*/fused_optim/_C*.so
  "$tools" -m wheel pack --dest-dir "$staging/built" "$staging"/unpacked/*

  # OpenMP must be torch's own: a second runtime would ignore torch.set_num_threads.
  "$tools" -m auditwheel repair --exclude libgomp.so.1 --plat "manylinux_2_28_$machine" \
    --only-plat --wheel-dir dist "$staging"/built/*.whl
done
cp "$staging"/*.tar.gz dist/
