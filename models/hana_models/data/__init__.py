"""Data sets, and conversions between image files, pixels and tensors."""
