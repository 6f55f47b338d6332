"""The transmitter and receiver services."""
