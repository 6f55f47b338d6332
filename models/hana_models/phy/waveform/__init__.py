"""Time-domain samples: SigMF recordings, their impairments, and the OFDM modem."""
