"""Building blocks of the neural systems: layers, adaptors, the DCT and tensor conversions."""
