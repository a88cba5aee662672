"""Metrics and the trace."""
