"""Checkpoints, the one decoder, and the list of model families."""
