#!/usr/bin/env bash
# Builds against the torch of $PYTHON, then tests and times the CUDA kernels. It fetches nothing.
# DEVICE=cpu rehearses the script itself on a machine with no GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
device=${DEVICE:-cuda}
site=$PWD/build/gpu

"$python" - "$device" <<'EOF'
import importlib.util, sys
needed = "torch setuptools pytest pytest_benchmark hypothesis sklearn click rich matplotlib PIL".split()
missing = [name for name in needed if importlib.util.find_spec(name) is None]
if missing:
    sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Install them, or set PYTHON.")
import torch
if sys.argv[1] == "cuda" and not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} sees no GPU. `make test-cuda-host` needs none.")
EOF

rm -rf "$site"
CAMELS_BUILD_CUDA=1 "$python" -m pip install -q --no-index --no-build-isolation --no-deps \
  --target "$site" .
export PYTHONSAFEPATH=1 PYTHONUNBUFFERED=1 PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH}

# Time on a GPU is scarce, so a failing stage does not stop the others.
failed=()
stage() {
  printf '\n== %s (at %d s)\n' "$1" "$SECONDS"
  "${@:2}" || failed+=("$1")
}

stage doctor "$python" -m camels_train doctor
stage tests "$python" -m pytest -q tests/ext tests/gpu --device "$device" \
  -m "not install and not integrations and not cuda_host"
stage benchmarks "$python" -m pytest -q benchmarks --device "$device" -k "not rotated and not million" \
  --benchmark-quiet --benchmark-json=build/benchmarks-gpu.json
if [ "$device" = cuda ] && command -v compute-sanitizer >/dev/null; then
  for tool in memcheck racecheck synccheck; do
    stage "$tool" env PYTORCH_NO_CUDA_MEMORY_CACHING=1 timeout 90 compute-sanitizer --tool "$tool" \
      --kernel-name kns=camels --error-exitcode 1 "$python" -m pytest -q tests/ext/test_values.py \
      --device cuda -m native -k "(any_size and float32) or strides or half_precision or integer"
  done
else
  echo "compute-sanitizer was not run"
fi

printf '\n%d s. Failed: %s\n' "$SECONDS" "${failed[*]:-nothing}"
[ ${#failed[@]} -eq 0 ]
