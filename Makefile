PYTHON ?= python3
EXTRAS ?= dev,heic,hevc,ray,sionna,ssimulacra2
UV := .uv/bin/uv
BIN := .venv/bin
PROTOS := $(wildcard proto/hana/v1/*.proto)

.PHONY: install demo test lint proto figures

install: .venv/.installed

# uv finds or fetches the Python that .python-version names. Any Python can install uv. That one is
# started outside the checkout, where a version manager would ask for the missing version too.
$(UV):
	cd / && $(PYTHON) -m venv "$(CURDIR)/.uv"
	.uv/bin/pip install --quiet uv

.venv/.installed: pyproject.toml .python-version | $(UV)
	$(UV) venv --quiet --clear .venv
	$(UV) pip install --quiet --compile-bytecode --python .venv --editable '.[$(EXTRAS)]'
	touch $@

demo: install
	$(BIN)/hana-client send samples/coffee.png --snr 5 --sigma-e 0.05 -o out/ --compare out/coffee.compare.png --force
	@echo "The original and the received picture are side by side in out/coffee.compare.png"

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

proto: install
	$(BIN)/python -m grpc_tools.protoc -Iproto --python_out=proto --pyi_out=proto --grpc_python_out=proto $(PROTOS)

# Redraws docs/figures/ from the results committed in docs/results/.
R := docs/results
PLOT = $(BIN)/hana-models plot --force --no-bands -o docs/figures/$(1).png
figures: install
	$(call PLOT,fig2) $(R)/csi.json --title "Fig. 2: imperfect CSI, CIFAR-10"
	$(call PLOT,fig4) $(R)/cifar10-fine*.json -x snr_db,sigma_e2 --series model --title "Fig. 4: CIFAR-10 at 1/12"
	$(call PLOT,fig5) $(R)/kodak*.json -x snr_db,sigma_e2 --where pilots=0 --series model --title "Fig. 5: Kodak24 at 1/48, with no pilots"
	$(call PLOT,cliff) $(R)/cliff-*.json --models hana-plus hana avif-ldpc --series model --title "Planned for 10 dB, Kodak24"
	$(call PLOT,age) $(R)/age-*.json -x csi_delay_ms --title "CDL-C at 30 km/h, Kodak24"
	$(call PLOT,time-kodak) $(R)/time-kodak.json -x ms_per_picture --series model --title "Kodak24 at 1/48"
	$(call PLOT,time-cifar10) $(R)/time-cifar10.json -x ms_per_picture --series model --title "CIFAR-10 at 1/12"
	$(call PLOT,ratios) $(R)/*ratios.json -x bandwidth_ratio --series dataset --title "hana-plus by ratio"
	$(call PLOT,antennas) $(R)/antennas.json -x antennas --title "hana-plus by array size"
	$(call PLOT,correlation) $(R)/correlation.json -x correlation --title "hana-plus by antenna correlation"
