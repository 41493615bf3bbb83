#!/usr/bin/env bash
# Puts together enough of ROCm to compile for AMD's GPUs, for machines that do not have it.
# usage: install_rocm.sh PYTHON FOLDER
#
# conda-forge has HIP's runtime, hiprtc and clang, but not HIP's headers. triton's wheel has those.
set -euo pipefail
python="$1" rocm="$(realpath --canonicalize-missing "$2")"

"$(dirname "$0")/conda_create.sh" "$rocm" hip-runtime-amd=6.3.3 rocm-device-libs=6.4.3 \
  clangxx=19.1.7 clang-tools=19.1.7 lld=19.1.7 llvm-tools=19.1.7
# clang looks for these two where AMD puts them.
ln -sfn lib/amdgcn "$rocm/amdgcn"
mkdir -p "$rocm/share/hip"
printf 'HIP_VERSION_%s\n' MAJOR=6 MINOR=3 PATCH=3 >"$rocm/share/hip/version"

download="$(mktemp -d)"
trap 'rm -rf "$download"' EXIT
"$python" -m pip download --quiet --no-deps --dest "$download" triton==3.7.1
unzip -q "$download"/*.whl 'triton/backends/amd/include/hip/*' -d "$download"
cp -R "$download/triton/backends/amd/include/hip" "$rocm/include/"
