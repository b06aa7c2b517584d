# Each target sets up what it needs in $(VENV), from the versions in constraints.txt.

PYTHON ?= python3
VENV ?= .venv
DATA ?= $(HOME)/shortlist-data
BIN := $(VENV)/bin
# Spark before 4.2 does not run on Java 25, so its tests use the Java 17 or 21 in this directory.
OLD_JAVA ?= $(firstword $(wildcard /usr/lib/jvm/java-17-openjdk-* /usr/lib/jvm/java-21-openjdk-*))
USE_OLD_JAVA = JAVA_HOME="$(or $(OLD_JAVA),$(error Set OLD_JAVA to the home of Java 17 or 21))" PATH="$(OLD_JAVA)/bin:$$PATH"
TEST_ON = $(if $(filter 3.5 4.0 4.1,$(1)),$(USE_OLD_JAVA) )build/spark-$(1)/bin/python -m pytest
# With -j, print each target's output in one piece.
MAKEFLAGS += --output-sync=target

.PHONY: install demo test test-integration test-compat test-compat-short lint bench

install: $(VENV)/installed

demo: $(VENV)/installed
	$(BIN)/shortlist demo

test: $(VENV)/installed-test
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup

test-integration: $(VENV)/installed-test
	$(BIN)/python -m pytest -m integration

# Independent runs, longest first, for `make -j2 -k test-compat`. Each has its own temporary directory and ports.
# compat-pipeline-SERIES-TYPE is the behaviour suite with a session type of tests/compat/sessions.py.
COMPAT_TARGETS := compat-pipeline-4.3-connect compat-full-3.5 compat-pipeline-4.3-switched \
	compat-pipeline-4.1-iceberg compat-pipeline-4.0-switched compat-pipeline-3.5-switched \
	compat-pipeline-4.2-classic compat-install compat-stores-3.5 compat-connect-4.0 compat-stores-4.1 \
	compat-connect-4.3
SERIES = $(firstword $(subst -, ,$*))
.PHONY: $(COMPAT_TARGETS)

test-compat: $(COMPAT_TARGETS)

.SECONDEXPANSION:
$(filter compat-pipeline-%,$(COMPAT_TARGETS)): compat-pipeline-%: build/spark-$$(SERIES)/installed
	$(call TEST_ON,$(SERIES)) tests/pipeline -k spark --spark $(lastword $(subst -, ,$*))

compat-full-3.5: build/spark-3.5/installed
	$(call TEST_ON,3.5) tests/pipeline tests/inputs tests/storage tests/tools/test_als.py

compat-connect-4.0 compat-connect-4.3: compat-connect-%: build/spark-%/installed
	$(call TEST_ON,$*) tests/compat/test_connect.py -m compat

compat-stores-3.5 compat-stores-4.1: compat-stores-%: build/spark-%/installed
	$(call TEST_ON,$*) tests/compat/test_stores.py -m compat

compat-install: build/spark-3.5/installed $(VENV)/installed-test
	OLD_JAVA="$(OLD_JAVA)" $(BIN)/python -m pytest tests/compat/test_install.py -m compat

test-compat-short: build/spark-3.5/installed build/spark-4.3/installed
	$(call TEST_ON,3.5) tests/pipeline -m short
	$(call TEST_ON,4.3) tests/pipeline -m short -k spark --spark switched
	$(call TEST_ON,4.3) tests/compat/test_connect.py -m compat
	$(call TEST_ON,3.5) tests/compat/test_stores.py -m compat

lint: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# DATA holds the sets that benchmarks/README.md describes.
bench: build/bench/installed
	build/bench/bin/python -m benchmarks.search "$(DATA)" compare

# Each Spark has an environment of its own. The oldest has the lowest versions that pyproject.toml allows.
SPARK_3.5 := --python 3.11 pyspark==3.5.10 delta-spark==3.3.3 'pandas<3'
SPARK_4.0 := --python 3.12 pyspark==4.0.5 delta-spark==4.0.1 'pandas<3'
SPARK_4.1 := --python 3.13 pyspark==4.1.4 delta-spark==4.4.1 'pandas<3'
SPARK_4.2 := --python 3.14 pyspark==4.2.1 delta-spark==4.5.0 'pandas<3'
SPARK_4.3 := --python 3.15 pyspark==4.3.0 delta-spark==4.5.0
# uv looks for each Python on the PATH, to which pyenv's are added, and otherwise downloads it.
UV := PATH="$$PATH:$$(printf '%s:' "$${PYENV_ROOT:-$$HOME/.pyenv}"/versions/*/bin)" $(BIN)/uv --quiet
PINS = $(if $(filter 3.5,$*),$(UV) pip compile pyproject.toml --no-deps --resolution lowest-direct -o $(1),\
	grep -Ev '^(pyspark|delta-spark|pandas|py4j|protobuf)==' constraints.txt > $(1))

build/spark-%/installed: pyproject.toml constraints.txt Makefile | $(VENV)/installed-test
	$(UV) venv --clear $(wordlist 1,2,$(SPARK_$*)) $(@D)
	$(call PINS,$(@D)/pins.txt)
	$(UV) pip install --python $(@D) --constraint $(@D)/pins.txt --editable '.[compat]' \
		$(wordlist 3,5,$(SPARK_$*))
	touch $@

# ScaNN, one of the peers, has no build for a later Python.
build/bench/installed: pyproject.toml constraints.txt | $(VENV)/installed-test
	$(UV) venv --clear --python 3.13 $(@D)
	$(UV) pip install --python $(@D) --constraint constraints.txt --editable '.[bench]'
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(VENV)/installed-test: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[test]'
	touch $@
