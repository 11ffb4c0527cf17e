PYTHON ?= python3
BIN := .venv/bin
# With a working NVIDIA driver, both backends get their CUDA libraries.
BACKENDS ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda,jax-cuda || echo jax)
INSTALL := $(BIN)/pip install --quiet --constraint requirements.lock --editable

.PHONY: install demo test lint benchmarks

install: .venv/installed

.venv/installed: setup.cfg requirements.lock
	$(PYTHON) -m venv .venv
	$(INSTALL) '.[demo,$(BACKENDS),dev]'
	touch $@

demo: install
	$(BIN)/python train.py --dataset=mnist_sample --adv=pgd --epochs=10 --attack_steps=5 --batch_size=32 --run_dir=runs/demo
	$(BIN)/python eval.py --model=runs/demo --effort=quick --limit=500 --output_dir=runs/demo/eval

test: install
	$(BIN)/pytest -q -n 2 --dist loadfile
	KERAS_BACKEND=jax $(BIN)/pytest -q -n 2 --dist loadfile -m both_backends

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: install
	$(INSTALL) '.[benchmarks]'
	$(BIN)/python -m benchmarks
