"""Image I/O, PSNR, result files and plots. This package does not import torch."""
