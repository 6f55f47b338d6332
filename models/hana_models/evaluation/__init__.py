"""Scoring systems on images over a grid of channels.

`planning` expands an `EvaluationRequest` into an `EvaluationJob`, with one `EvaluationPoint` for
each result row. `runner` scores the job batch by batch, and `aggregation` builds the rows.
This module does not import torch, since argument parsing reads it.
"""

CSI_CONDITIONS = ("perfect", "direct", "finetuned")
