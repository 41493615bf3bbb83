# This workflow has passed actionlint, and has never run.
name: Check

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    defaults:
      run:
        shell: bash -el {0}
    steps:
      - uses: actions/checkout@v4
      # The environment puts nvcc on PATH, and the action puts micromamba there.
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: nvcc
          create-args: cuda-nvcc-impl=13.0 cuda-nvcc-tools=13.0 cuda-cudart-static=13.0
          cache-environment: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: .ci/run
        env:
          # A CUDA build of torch would not fit on the runner's disk.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
