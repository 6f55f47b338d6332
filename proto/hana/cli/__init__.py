"""Command-line infrastructure: the entry point, argument types and shared flags."""
