# Each target makes the virtual environment that it needs.
PYTHON ?= python3

.PHONY: demo test quick docs benchmark

demo: .venv-demo/ready
	.venv-demo/bin/python examples/classify.py

test: .venv-test/ready
	.venv-test/bin/python tools/check.py

quick: .venv-test/ready
	.venv-test/bin/tox run -e quick

docs: .venv-test/ready
	.venv-test/bin/tox run -e docs

benchmark: .venv-benchmark/ready
	.venv-benchmark/bin/python -m benchmarks

PACKAGES_demo = --editable ".[cpu,examples]"
PACKAGES_test = "tox>=4.20,<5"
PACKAGES_benchmark = --editable ".[cpu]" torch==2.13.0 matplotlib scipy transformers gguf onnx onnxruntime openvino jax

.venv-%/ready: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "ruda needs Python 3.11 or later: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet $(PACKAGES_$*)
	@touch $@
