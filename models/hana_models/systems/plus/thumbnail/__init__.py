"""The hana-plus codec for images of up to 64 pixels a side."""
