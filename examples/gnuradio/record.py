#!/usr/bin/python3
"""Record a SoapySDR device as SigMF, for `hana-models decode --waveform ofdm`.

It needs GNU Radio 3.10, and has not met real hardware.
"""

import argparse
import json
from pathlib import Path

from gnuradio import blocks, gr, soapy


def record_samples(source, antenna_count, sample_count, sample_rate, output_path):
    """Write `sample_count` samples of each port of `source` as one interleaved recording."""
    metadata = {
        "global": {
            "core:datatype": "cf32_le",
            "core:num_channels": antenna_count,
            "core:sample_rate": sample_rate,
            "core:version": "1.2.0",
        },
        "captures": [{"core:sample_start": 0}],
        "annotations": [],
    }
    output_path.with_suffix(".sigmf-meta").write_text(json.dumps(metadata, indent=2))
    flowgraph = gr.top_block()
    interleaver = blocks.interleave(gr.sizeof_gr_complex)
    for antenna in range(antenna_count):
        flowgraph.connect((source, antenna), (interleaver, antenna))
    limiter = blocks.head(gr.sizeof_gr_complex, sample_count * antenna_count)
    sink = blocks.file_sink(gr.sizeof_gr_complex, str(output_path.with_suffix(".sigmf-data")))
    flowgraph.connect(interleaver, limiter, sink)
    flowgraph.run()
    sink.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, metavar="RX.sigmf-meta")
    parser.add_argument("--device", required=True, help="such as driver=rtlsdr")
    parser.add_argument("--frequency", type=float, required=True, help="the carrier, in Hz")
    parser.add_argument("--sample-rate", type=float, required=True, help="in Hz")
    parser.add_argument("--gain", type=float, default=20.0, help="in dB (default 20)")
    parser.add_argument("--antennas", type=int, default=1, help="(default 1)")
    parser.add_argument("--seconds", type=float, default=10.0, help="(default 10)")
    args = parser.parse_args()
    for suffix in (".sigmf-meta", ".sigmf-data"):
        if args.output.with_suffix(suffix).exists():
            parser.error(f"{args.output.with_suffix(suffix)} exists; choose another output")

    try:
        source = soapy.source(args.device, "fc32", args.antennas, "", "", [""], [""])
    except RuntimeError as error:
        raise SystemExit(
            f"cannot open --device {args.device!r} ({error}); check it and its SoapySDR module"
        ) from error
    for antenna in range(args.antennas):
        source.set_sample_rate(antenna, args.sample_rate)
        source.set_frequency(antenna, args.frequency)
        source.set_gain(antenna, args.gain)
    sample_count = round(args.seconds * args.sample_rate)
    record_samples(source, args.antennas, sample_count, args.sample_rate, args.output)


if __name__ == "__main__":
    main()
