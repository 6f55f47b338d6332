"""The hana-plus codec for photographs. `system.py` is the entry point."""
