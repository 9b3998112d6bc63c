# Every check that needs no GPU. CONTRIBUTING.md lists those that do.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      CCACHE_DIR: ${{ github.workspace }}/build/ccache
      CCACHE_MAXSIZE: 1G
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"

      # NVIDIA's repository has the compiler apart from the toolkit's gigabytes of libraries.
      - name: Install nvcc and the disassembler
        run: |
          curl --fail --silent --show-error --location --output "$RUNNER_TEMP/keyring.deb" \
            https://developer.download.nvidia.com/compute/cuda/repos/ubuntu2404/x86_64/cuda-keyring_1.1-1_all.deb
          sudo dpkg --install "$RUNNER_TEMP/keyring.deb"
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends ccache libgtest-dev \
            cuda-nvcc-13-0 cuda-cudart-dev-13-0 cuda-cuobjdump-13-0 cuda-nvdisasm-13-0
          echo /usr/local/cuda-13.0/bin >>"$GITHUB_PATH"

      - uses: actions/cache@v4
        with:
          path: build/ccache
          key: ccache-${{ github.sha }}
          restore-keys: ccache-

      - run: .ci/run
