#!/usr/bin/python3
"""Play a recording of `hana-models encode --waveform ofdm` on a SoapySDR device.

It needs GNU Radio 3.10, and has not met real hardware. Transmit only where you are licensed to.
"""

import argparse
import json
from pathlib import Path

from gnuradio import blocks, gr, soapy

# Zeros around the frame, for the radio's start-up and for what its buffers hold at the end.
PADDING_SECONDS = 0.25
MAX_INTEGER = {"ci16_le": 32767, "ci8": 127}


def build_source(data_path, datatype):
    """Return the blocks that read a SigMF data file as complex floats within ±1."""
    if datatype == "cf32_le":
        return [blocks.file_source(gr.sizeof_gr_complex, str(data_path))]
    if datatype == "ci16_le":
        converter = blocks.interleaved_short_to_complex(scale_factor=MAX_INTEGER[datatype])
        return [blocks.file_source(gr.sizeof_short, str(data_path)), converter]
    converter = blocks.interleaved_char_to_complex(scale_factor=MAX_INTEGER[datatype])
    return [blocks.file_source(gr.sizeof_char, str(data_path)), converter]


def build_flowgraph(metadata, data_path, sample_rate, sink):
    """Connect each antenna of a recording to a port of `sink`, with zeros before and after."""
    antenna_count = metadata.get("core:num_channels", 1)
    sample_bytes = {"cf32_le": 8, "ci16_le": 4, "ci8": 2}[metadata["core:datatype"]]
    frame_length = data_path.stat().st_size // (sample_bytes * antenna_count)
    padding_length = round(PADDING_SECONDS * sample_rate)
    flowgraph = gr.top_block()
    splitter = blocks.deinterleave(gr.sizeof_gr_complex)
    flowgraph.connect(*build_source(data_path, metadata["core:datatype"]), splitter)
    for antenna in range(antenna_count):
        lengths = [padding_length, frame_length, padding_length]
        multiplexer = blocks.stream_mux(gr.sizeof_gr_complex, lengths)
        limiter = blocks.head(gr.sizeof_gr_complex, sum(lengths))
        flowgraph.connect(blocks.null_source(gr.sizeof_gr_complex), (multiplexer, 0))
        flowgraph.connect((splitter, antenna), (multiplexer, 1))
        flowgraph.connect(blocks.null_source(gr.sizeof_gr_complex), (multiplexer, 2))
        flowgraph.connect(multiplexer, limiter, (sink, antenna))
    return flowgraph


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path, metavar="TX.sigmf-meta")
    parser.add_argument("--device", required=True, help="such as driver=hackrf")
    parser.add_argument("--frequency", type=float, required=True, help="the carrier, in Hz")
    parser.add_argument("--gain", type=float, default=0.0, help="in dB (default 0)")
    parser.add_argument("--sample-rate", type=float, help="in Hz (default: the recording's)")
    args = parser.parse_args()
    metadata = json.loads(args.recording.with_suffix(".sigmf-meta").read_text())["global"]
    sample_rate = args.sample_rate or metadata.get("core:sample_rate")
    if not sample_rate:
        parser.error("the recording has no core:sample_rate; give --sample-rate")
    if metadata["core:datatype"] not in ("cf32_le", *MAX_INTEGER):
        parser.error(
            f"core:datatype is {metadata['core:datatype']!r}, expected cf32_le, ci16_le or ci8"
        )

    antenna_count = metadata.get("core:num_channels", 1)
    try:
        sink = soapy.sink(args.device, "fc32", antenna_count, "", "", [""], [""])
    except RuntimeError as error:
        raise SystemExit(
            f"cannot open --device {args.device!r} ({error}); check it and its SoapySDR module"
        ) from error
    for antenna in range(antenna_count):
        sink.set_sample_rate(antenna, sample_rate)
        sink.set_frequency(antenna, args.frequency)
        sink.set_gain(antenna, args.gain)
    build_flowgraph(metadata, args.recording.with_suffix(".sigmf-data"), sample_rate, sink).run()


if __name__ == "__main__":
    main()
