"""The digital baseline: image codecs with a channel code, and their capacity bounds."""
