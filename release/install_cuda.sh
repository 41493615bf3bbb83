#!/usr/bin/env bash
# Puts CUDA 12.8's compiler into cibuildwheel's manylinux_2_28 container.
set -euo pipefail

machine="$(uname -m)"
repository="https://developer.download.nvidia.com/compute/cuda/repos/rhel8/${machine/aarch64/sbsa}"
curl --fail --silent --show-error --output /etc/yum.repos.d/cuda.repo "$repository/cuda-rhel8.repo"
dnf install --assumeyes cuda-nvcc-12-8 cuda-cudart-devel-12-8
