"""Training: runs a model's recipe, stage by stage, in a resumable run directory."""
