"""The built-in systems. None imports another."""
