"""GNU Radio's side of `modem.py`. It runs under the system's Python, which has GNU Radio.

It prints JSON: the samples that `ofdm_tx` made, each flowgraph's CPU seconds over all its threads,
and the fraction of the bytes that `ofdm_rx` delivered.
"""

import argparse
import json
import math
import tempfile
import time
from pathlib import Path

import numpy as np
from gnuradio import blocks, digital, gr

LENGTH_TAG = "packet_length"
PACKET_BYTES = 500  # near the most that ofdm_tx's buffers hold
# Two sync words, the header, and the payload with its CRC on 48 QPSK subcarriers.
SAMPLES_PER_PACKET = 80 * (3 + math.ceil((PACKET_BYTES + 4) / 12))


def measure_flowgraph(*chain):
    """Connect the blocks in order and run them. Return the CPU seconds."""
    flowgraph = gr.top_block()
    flowgraph.connect(*chain)
    started = time.process_time()
    flowgraph.run()
    return time.process_time() - started


def build_transmitter(path):
    """Return the blocks from a file of bytes to OFDM samples."""
    return (
        blocks.file_source(gr.sizeof_char, str(path)),
        blocks.stream_to_tagged_stream(gr.sizeof_char, 1, PACKET_BYTES, LENGTH_TAG),
        digital.ofdm_tx(packet_length_tag_key=LENGTH_TAG, bps_payload=2),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample_count", type=int)
    parser.add_argument("snr_db", type=float)
    args = parser.parse_args()
    generator = np.random.default_rng(0)
    byte_count = args.sample_count // SAMPLES_PER_PACKET * PACKET_BYTES
    with tempfile.TemporaryDirectory() as directory:
        payload_path = Path(directory, "payload")
        capture_path = Path(directory, "capture")
        payload_path.write_bytes(generator.bytes(byte_count))
        null_sink = blocks.null_sink(gr.sizeof_gr_complex)
        transmit_seconds = measure_flowgraph(*build_transmitter(payload_path), null_sink)

        file_sink = blocks.file_sink(gr.sizeof_gr_complex, str(capture_path))
        measure_flowgraph(*build_transmitter(payload_path), file_sink)
        file_sink.close()
        samples = np.fromfile(capture_path, np.complex64)
        deviation = samples.std() * 10 ** (-args.snr_db / 20) / np.sqrt(2)
        noise = generator.standard_normal(2 * len(samples), np.float32).view(np.complex64)
        (samples + np.float32(deviation) * noise).tofile(capture_path)

        byte_sink = blocks.vector_sink_b()
        receive_seconds = measure_flowgraph(
            blocks.file_source(gr.sizeof_gr_complex, str(capture_path)),
            digital.ofdm_rx(packet_length_tag_key=LENGTH_TAG, bps_payload=2),
            byte_sink,
        )
    result = {
        "sample_count": len(samples),
        "transmit_seconds": transmit_seconds,
        "receive_seconds": receive_seconds,
        "delivered_fraction": len(byte_sink.data()) / byte_count,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
