"""An OFDM modem that carries complex symbols over a real radio. See docs/radio.md.

`transmitter` and `receiver` are its two ends. `hana_models.radio` connects them to a `Codec`.
"""

import warnings

with warnings.catch_warnings():  # the first import of scipy.special adds a warning filter
    import scipy.fft  # noqa: F401
