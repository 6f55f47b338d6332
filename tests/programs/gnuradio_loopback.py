"""Run the example flowgraphs with vectors in place of a radio, under the system's Python.

Usage: gnuradio_loopback.py EXAMPLES_DIRECTORY TX.sigmf-meta RX.sigmf-meta
"""

import importlib
import json
import sys
from pathlib import Path

import numpy as np
from gnuradio import blocks, gr

SAMPLE_RATE = 4000.0


class Antennas(gr.hier_block2):
    """Several one-port blocks as the ports of one source or sink."""

    def __init__(self, ports, is_source):
        signature = gr.io_signature(len(ports), len(ports), gr.sizeof_gr_complex)
        empty = gr.io_signature(0, 0, 0)
        super().__init__("antennas", *((empty, signature) if is_source else (signature, empty)))
        for index, port in enumerate(ports):
            self.connect(*((port, (self, index)) if is_source else ((self, index), port)))


def main():
    examples_directory, input_path, output_path = map(Path, sys.argv[1:])
    sys.path.insert(0, str(examples_directory))
    play = importlib.import_module("play")
    record = importlib.import_module("record")
    metadata = json.loads(input_path.read_text())["global"]
    sinks = [blocks.vector_sink_c() for _ in range(metadata["core:num_channels"])]
    data_path = input_path.with_suffix(".sigmf-data")
    play.build_flowgraph(metadata, data_path, SAMPLE_RATE, Antennas(sinks, False)).run()

    samples = np.array([sink.data() for sink in sinks])
    source = Antennas([blocks.vector_source_c(row) for row in samples], True)
    record.record_samples(source, *samples.shape, SAMPLE_RATE, output_path)


if __name__ == "__main__":
    main()
