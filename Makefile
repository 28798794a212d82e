UV := .venvs/uv/bin/uv
PEERS := benchmarks/peers

.PHONY: install demo test test-full test-docker test-clusters benchmark gpu-check gpu-wheels constraints

install: $(UV)  ## Makes .venv, with qfleet in it.
	@python=$$(scripts/find-python 3.12 3.13 3.11 3.10 || scripts/find-python --fetch 3.12) \
	  || { echo "qfleet needs Python 3.10 to 3.13, and none was found." >&2; exit 1; }; \
	scripts/install .venv "$$python" --editable .

demo: install  ## Trains CartPole to a solved policy.
	.venv/bin/qfleet train cartpole

test: $(UV)  ## Lints and tests.
	@scripts/test "not full"

test-full: $(UV)  ## Adds the whole matrix and the long runs.
	@scripts/test "full or not full"

test-docker: $(UV)  ## Runs both compose files on a Docker engine, through their faults.
	@lack=$$(scripts/check-docker) || { echo "Cannot test on Docker: $$lack." >&2; exit 1; }
	@python=$$(scripts/find-python --fetch 3.12 3.13 || scripts/find-python 3.11 3.10) \
	  && scripts/install .venv "$$python" --editable . --requirement tests/requirements.txt
	QFLEET_REQUIRE=docker .venv/bin/python -m pytest -v -m docker tests/docker

test-clusters: $(UV)  ## Runs Slurm and Kubernetes on this machine, through their faults.
	@python=$$(scripts/find-python --fetch 3.12 3.13 || scripts/find-python 3.11) \
	  && scripts/install .venv "$$python" --editable ".[ray]" --requirement tests/requirements.txt
	QFLEET_REQUIRE=clusters .venv/bin/python -m pytest -v tests/clusters

benchmark: install $(foreach peer,baselines acme rejax rllib d3rlpy scikit-learn,.venvs/$(peer)/installed)  ## Beside the peers.
	scripts/install .venv .venv/bin/python --editable ".[atari,box2d,compiled,data,minatar,ray,video]" \
	  mpe2 popgym bsuite minigrid highway-env simpy
	$(UV) pip install --quiet --python .venv --no-deps job-shop-lib  # For its instances alone.
	scripts/install .venvs/launchpad "$$(scripts/find-python --fetch 3.10)" \
	  --editable ".[atari,launchpad]"
	.venv/bin/python -m benchmarks

gpu-check: install .venvs/baselines/installed  ## Checks the learner, and times whole runs, on an NVIDIA GPU.
	scripts/install .venv .venv/bin/python --editable ".[atari,compiled,cuda]"
	.venv/bin/python -m benchmarks.gpu_check

gpu-wheels: $(UV)  ## For a GPU machine that has JAX and Python 3.12 but no network.
	.venvs/uv/bin/pip download --quiet --no-deps --only-binary=:all: --python-version 3.12 \
	  --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
	  --constraint constraints/python-3.11-and-later.txt --dest .wheels \
	  ale-py chardet dm-env dm-haiku dm-tree farama-notifications flashbax greenlet gymnasium gymnax \
	  jinja2 jmp lz4 markupsafe minatar rlax seaborn stable-baselines3==2.9.2 tensorboardX tomli-w wrapt

# Distrax needs tfp-nightly, whose old builds are deleted, so a pin on it would go bad.
COMPILE := $(UV) pip compile pyproject.toml tests/requirements.txt --quiet --no-config --upgrade \
  --universal --no-header --no-annotate --no-emit-package tfp-nightly \
  --extra atari --extra box2d --extra data --extra minatar --extra onnx --extra tune --extra video
COMPILE_FOR_3_10 := $(subst --universal,--python-platform linux,$(COMPILE)) --python-version 3.10

constraints: $(UV)  ## Pins the newest versions that fit together.
	$(COMPILE) --python-version 3.11 --extra ray --extra compiled \
	  --output-file constraints/python-3.11-and-later.txt
	$(COMPILE_FOR_3_10) --extra ray --extra compiled --output-file constraints/python-3.10.txt
	$(COMPILE_FOR_3_10) --extra launchpad --output-file constraints/launchpad.txt

$(UV):
	python3 -m venv .venvs/uv
	.venvs/uv/bin/pip install --quiet uv

$(foreach peer,baselines rejax rllib d3rlpy scikit-learn,.venvs/$(peer)/installed): .venvs/%/installed: $(PEERS)/%.txt | $(UV)
	"$$(scripts/find-python --fetch 3.11)" -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@

.venvs/acme/installed: $(PEERS)/acme.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python "$$(scripts/find-python --fetch 3.10)" $(@D)
	$(UV) pip install --quiet --compile-bytecode --python $(@D) --requirement $<
	touch $@
