"""Forward error correction and error detection."""
