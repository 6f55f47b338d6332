"""Pass a cf32 file through one of GNU Radio's channel models, under the system's Python.

Usage: gnuradio_channel.py INPUT OUTPUT BLOCK_NAME KEYWORD_ARGUMENTS_AS_JSON
"""

import json
import sys

from gnuradio import blocks, channels, gr


def main():
    input_path, output_path, block_name, arguments_json = sys.argv[1:]
    arguments = json.loads(arguments_json)
    if "taps" in arguments:
        arguments["taps"] = [complex(*tap) for tap in arguments["taps"]]
    source = blocks.file_source(gr.sizeof_gr_complex, input_path)
    channel = getattr(channels, block_name)(**arguments)
    sink = blocks.file_sink(gr.sizeof_gr_complex, output_path)
    flowgraph = gr.top_block()
    flowgraph.connect(source, channel, sink)
    flowgraph.run()
    sink.close()


if __name__ == "__main__":
    main()
