# Every target but test-gpu and test-lowest makes and uses a virtual environment in .venv.
PYTHON ?= python3
VENV ?= .venv
LOWEST_VENV ?= .venv-lowest
DATA_DIR ?= data
RUNS ?= runs/reproduce
BIN := $(abspath $(VENV))/bin
LOWEST_BIN := $(abspath $(LOWEST_VENV))/bin
USER_PATH := $(PATH)
export PATH := $(BIN):$(PATH)

CTEST := "$(BIN)/ctest" --test-dir build/cmake --output-on-failure --no-tests=error --parallel 2
NATIVE := $(shell find csrc -type f) setup.py
FORMATTED := $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

QUICK := tests/released tests/test_docs.py tests/test_private_names.py \
	$(patsubst %,tests/ext/test_%.py,any_batch arguments drift edge_cases memory observe properties \
		rehearsal replay token_anchor tokens unsound_samples) \
	$(patsubst %,tests/train/test_%.py,any_model checkpoints folders own_methods scenarios stages \
		array_files image_folders table_columns table_files)

# The quick tests, and those that lean most on other libraries.
LOWEST_TESTS ?= $(QUICK) \
	$(patsubst %,tests/ext/test_%.py,adapting avalanche head hugging_face lightning \
		pretrained_anchor) \
	$(patsubst %,tests/train/test_%.py,doctor encoders estimators evaluate export fit pretrained \
		report tables train_command)

.PHONY: demo test test-quick test-cuda-host test-sanitize test-gpu test-fallback test-install \
	test-integrations test-lowest host-runner cuda-cost lint format bench bench-sweep \
	bench-end-to-end bench-reading bench-rehearsal bench-own-loop bench-fine-tuning bench-fit \
	bench-fit-cost bench-fit-encoders bench-stages bench-orthogonality bench-year bench-unknown \
	bench-published bench-heads bench-adapting bench-head-speed bench-scale doc-tables clean

demo: $(VENV)/.built
	"$(BIN)/camels" train --method sgd --out runs/demo-sgd --overwrite
	"$(BIN)/camels" train --method camels --out runs/demo-camels --overwrite

test: $(VENV)/.dev host-runner
	"$(BIN)/pytest" -q
	$(CTEST) -R mutant

test-quick: $(VENV)/.dev
	OMP_NUM_THREADS=1 "$(BIN)/pytest" -q -m "not cuda_host" -k "not compile" $(QUICK)

# The CUDA kernels, executed on the CPU: the suite, the mutants, then the sanitizers.
test-cuda-host: $(VENV)/.dev host-runner
	"$(BIN)/pytest" -q -m cuda_host --every-order
	"$(BIN)/cmake" --build build/cmake --target check_cuda
	$(CTEST) -R cuda

cuda-cost: $(VENV)/.dev build/cmake/build.ninja
	"$(BIN)/cmake" --build build/cmake --target cuda_host
	PYTHONPATH=tests:benchmarks "$(BIN)/python" -m support.cuda_cost build/cuda-cost.json

test-sanitize: build/cmake/build.ninja
	"$(BIN)/cmake" --build build/cmake --target check_cpu check_cuda
	$(CTEST) -R sanitized

host-runner: build/cmake/build.ninja
	"$(BIN)/cmake" --build build/cmake --target cuda_host mutants

build/cmake/build.ninja: $(VENV)/.dev-tools
	"$(BIN)/cmake" -S . -B build/cmake -G Ninja -DPython_EXECUTABLE="$(BIN)/python"

# Uses the environment of $(PYTHON) as it is, and no network.
test-gpu:
	PATH="$(USER_PATH)" PYTHON="$(PYTHON)" OUT="$(OUT)" DEVICE="$(DEVICE)" scripts/test-gpu.sh

# On an install that found no compiler. Tests that name their engine have run on the reference.
# The README's first example is slow, and calls nothing that has a kernel.
test-fallback: $(VENV)/.dev
	rm -rf build/fallback
	CC=no-compiler CXX=no-compiler "$(BIN)/pip" install -q --no-build-isolation --no-deps \
		--target build/fallback .
	PYTHONSAFEPATH=1 PYTHONPATH="$(CURDIR)/build/fallback" "$(BIN)/pytest" -q --without-native \
		-m "not on_device and not integrations" -k "not readmes_first_example" \
		tests/ext tests/released tests/test_docs.py \
		$(patsubst %,tests/train/test_%.py,any_model doctor train_command)

test-integrations: $(VENV)/.integrations
	"$(BIN)/pytest" -q -m integrations

test-install: $(VENV)/.dev
	"$(BIN)/pytest" -q -m install

# On the lowest version that pyproject.toml allows of each dependency, those of all extras included.
# `packaging` is named as well, since its newest version would rule out the lowest Lightning.
test-lowest: export PATH := $(LOWEST_BIN):$(USER_PATH)
test-lowest: export VIRTUAL_ENV := $(abspath $(LOWEST_VENV))
test-lowest: $(LOWEST_VENV)/.tools
	echo "packaging>=24.2" | "$(LOWEST_BIN)/uv" pip compile -q --upgrade --resolution lowest-direct \
		--all-extras pyproject.toml - -o "$(LOWEST_VENV)/lowest.txt"
	"$(LOWEST_BIN)/uv" pip install -q -r "$(LOWEST_VENV)/lowest.txt" \
		httpx ninja hypothesis onnxruntime openpyxl peft pytest
	rm -rf build/lib.*
	CAMELS_BUILD_CUDA=0 "$(LOWEST_BIN)/uv" pip install -q --no-build-isolation --no-deps --reinstall .
	OMP_NUM_THREADS=1 PYTHONSAFEPATH=1 PYTHONPATH= "$(LOWEST_BIN)/pytest" -q \
		-m "not cuda_host and not datasets" -k "not compile and not spawned" $(LOWEST_TESTS)

bench-sweep: $(VENV)/.dev
	mkdir -p build
	"$(BIN)/python" benchmarks/sweep.py build/sweep.png

bench-end-to-end: $(VENV)/.integrations
	"$(BIN)/python" benchmarks/end_to_end.py --data-dir "$(DATA_DIR)"

bench-reading: $(VENV)/.dev
	"$(BIN)/python" benchmarks/reading.py

bench-rehearsal: $(VENV)/.dev
	"$(BIN)/python" benchmarks/rehearsal_cost.py

bench-own-loop: $(VENV)/.integrations
	"$(BIN)/python" benchmarks/own_loop.py --data-dir "$(DATA_DIR)"

bench-fine-tuning: $(VENV)/.integrations
	PYTHONPATH=benchmarks "$(BIN)/python" -m fine_tuning --data-dir "$(DATA_DIR)"
	PYTHONPATH=benchmarks "$(BIN)/python" -m fine_tuning --data-dir "$(DATA_DIR)" --cost distilgpt2 smollm2

bench-orthogonality: $(VENV)/.dev
	"$(BIN)/python" benchmarks/orthogonality.py --data-dir "$(DATA_DIR)"

doc-tables: $(VENV)/.dev
	"$(BIN)/python" scripts/doc_tables.py "$(RUNS)"

bench-fit: $(VENV)/.integrations
	PYTHONPATH=benchmarks "$(BIN)/python" -m real_work --data-dir "$(DATA_DIR)"

bench-stages: $(VENV)/.dev
	"$(BIN)/python" benchmarks/staged_tables.py random
	"$(BIN)/python" benchmarks/staged_tables.py letter --data-dir "$(DATA_DIR)"
	"$(BIN)/python" benchmarks/staged_tables.py changes --data-dir "$(DATA_DIR)"

bench-year: $(VENV)/.integrations
	PYTHONPATH=benchmarks "$(BIN)/python" -m real_work.year --data-dir "$(DATA_DIR)" --out build/year

bench-unknown: $(VENV)/.integrations
	PYTHONPATH=benchmarks "$(BIN)/python" -m real_work.unknown --data-dir "$(DATA_DIR)"

bench-published: $(VENV)/.integrations
	PYTHONPATH=benchmarks "$(BIN)/python" -m real_work.joined --data-dir "$(DATA_DIR)"
	PYTHONPATH=benchmarks "$(BIN)/python" -m real_work.tags --data-dir "$(DATA_DIR)"

bench-heads: $(VENV)/.integrations
	"$(BIN)/pip" install -q setfit
	PYTHONPATH=benchmarks "$(BIN)/python" -m real_work.heads --data-dir "$(DATA_DIR)"

bench-adapting: $(VENV)/.integrations
	PYTHONPATH=benchmarks "$(BIN)/python" -m real_work.adapting --data-dir "$(DATA_DIR)"

# BASELINE may name another checkout, which is then timed too.
bench-head-speed: $(VENV)/.integrations
	"$(BIN)/python" benchmarks/head_speed.py $(BASELINE)

bench-scale: $(VENV)/.integrations
	PYTHONPATH=benchmarks "$(BIN)/python" -m real_work.scale --data-dir "$(DATA_DIR)"

bench-fit-cost: $(VENV)/.integrations
	PYTHONPATH=benchmarks "$(BIN)/python" -m real_work.cost --data-dir "$(DATA_DIR)"

bench-fit-encoders: $(VENV)/.integrations
	PYTHONPATH=benchmarks "$(BIN)/python" -m real_work.encoders --data-dir "$(DATA_DIR)"

lint: $(VENV)/.dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports" --no-cache
	"$(BIN)/clang-format" --dry-run --Werror $(FORMATTED)

format: $(VENV)/.dev
	"$(BIN)/ruff" check --fix-only .
	"$(BIN)/ruff" format .
	"$(BIN)/clang-format" -i $(FORMATTED)

bench: $(VENV)/.dev
	mkdir -p build
	"$(BIN)/pytest" -q benchmarks --benchmark-json=build/benchmarks.json --benchmark-quiet

clean:
	rm -rf build dist camels_ext/*.so camels_ext/_build_info.json $(VENV)/.built

$(VENV)/.tools:
	$(PYTHON) -m venv $(VENV)
	"$(BIN)/pip" install -q "setuptools>=77" "packaging>=24.2" ninja
	touch $@

# torch goes in first, so that the kernels are built against the torch that will run them.
$(VENV)/.built: $(VENV)/.tools pyproject.toml $(NATIVE)
	"$(BIN)/pip" install -q "torch>=2.11" "torchvision>=0.26"
	"$(BIN)/pip" install -q --no-build-isolation -e ".[train]"
	touch $@

$(VENV)/.dev-tools: $(VENV)/.tools pyproject.toml
	"$(BIN)/pip" install -q "pip>=25.1"
	"$(BIN)/pip" install -q --group dev
	touch $@

$(VENV)/.dev: $(VENV)/.built $(VENV)/.dev-tools
	touch $@

$(VENV)/.integrations: $(VENV)/.dev
	"$(BIN)/pip" install -q --group integrations
	touch $@

$(LOWEST_VENV)/.tools:
	$(PYTHON) -m venv $(LOWEST_VENV)
	"$(LOWEST_BIN)/pip" install -q uv
	touch $@
