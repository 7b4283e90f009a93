#!/bin/sh
# What `make test-gpu` runs. DEVICE=cpu rehearses it on a machine with no GPU.
exec "${PYTHON:-python3}" "$(dirname "$0")/gpu_stages.py" \
  --device "${DEVICE:-cuda}" --out "${OUT:-$(dirname "$0")/../build/test-gpu}" "$@"
