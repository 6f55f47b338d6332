"""The systems of the paper: HANA-JSCC and its baselines."""
