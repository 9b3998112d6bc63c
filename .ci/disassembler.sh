# Sourced by the checks that read machine code. It gives them cuobjdump, and a folder in $work.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# A CUDA installation may have the compiler without the disassembler.
if ! command -v cuobjdump >/dev/null || ! command -v nvdisasm >/dev/null; then
  .venv/bin/python -m pip install --quiet --disable-pip-version-check --target "$work/tools" \
    "nvidia-cuda-cuobjdump==13.*" "nvidia-cuda-nvdisasm==13.*"
  PATH=$work/tools/nvidia/cu13/bin:$PATH
fi
