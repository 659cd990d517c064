STACK ?= pinned
PYTHON ?= python3
DATA ?= data
TRAINER ?= gpu
CARLA := experiment=ArmoryCarlaOverObjDet_TorchvisionFasterRCNN

VENV := $(if $(filter pinned,$(STACK)),.venv,.venv-$(STACK))
RUN := $(VENV)/bin/python -m
PYTEST := $(RUN) pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# ARGS is meant for the target that was named, not for a make that a test or a recipe starts.
MAKEOVERRIDES :=
unexport ARGS

.PHONY: help setup demo test test-slow test-full lint bench figures gpu-check carla-train carla-attack

help: ## List the targets. STACK=current uses Lightning 2; ARGS= is passed on.
	@awk -F':.*## ' '/^[a-z-]+:.*## / {printf "%-13s %s\n", $$1, $$2}' Makefile

setup: $(VENV)/.has-dev ## Create the environment, with the development tools.

demo: $(VENV)/.has-mart ## Train a small detector on synthetic scenes, and attack it.
	$(RUN) mart experiment=demo $(ARGS)

test: setup ## Run the quick tests. Needs no network.
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: setup ## Run the tests that `make test` leaves out.
	$(PYTEST) -m slow $(ARGS)

test-full: setup ## Run every test.
	$(PYTEST) $(ARGS)

lint: setup ## Check style, types and the direction of imports.
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	$(VENV)/bin/lint-imports --no-cache

bench: $(VENV)/.has-bench ## Measure speed against the peers, into logs/bench/speed.json.
	$(MAKE) STACK=current .venv-current/.has-bench
	$(RUN) scripts.figures --again --work logs/bench --rows logs/bench/speed.json $(or $(ARGS),speed/)

figures: setup $(VENV)/.has-bench ## Make the manual's figures. ARGS=--list shows the jobs.
	$(MAKE) STACK=current .venv-current/.has-bench
	$(RUN) scripts.figures $(ARGS)

gpu-check: setup ## Try mart on a GPU, into logs/gpu-check.json. ARGS=--tiny needs no GPU.
	$(RUN) scripts.gpu_check $(ARGS)

carla-train: $(VENV)/.has-mart ## Download CARLA (15 GB) into DATA, and train on it.
	$(RUN) mart.data download carla_over_obj_det $(DATA)
	$(RUN) mart $(CARLA) trainer=$(TRAINER) paths.data_dir=$(DATA) $(ARGS)

carla-attack: $(VENV)/.has-mart ## Attack WEIGHTS=FILE on CARLA's dev split (65 MB).
	$(if $(WEIGHTS),,$(error Give the detector: make carla-attack WEIGHTS=FILE))
	$(RUN) mart.data download carla_over_obj_det $(DATA) --splits dev
	$(RUN) mart $(CARLA) trainer=$(TRAINER) paths.data_dir=$(DATA) fit=false weights=$(WEIGHTS) \
		model=armory_faster_rcnn "attack=[mask,patch]" $(ARGS)

EXTRAS_dev := dev corruptions hf onnx wandb yolo $(if $(filter current,$(STACK)),dev-export)
EXTRAS_bench := bench

$(VENV)/.has-%: pyproject.toml constraints/$(STACK).txt
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python scripts/install.py $(STACK) $(EXTRAS_$*)
	touch $@ $(VENV)/.has-mart
