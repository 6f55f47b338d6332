"""Physical layer shared by all systems: pilots, equalization, bit loading, QAM and coding."""
