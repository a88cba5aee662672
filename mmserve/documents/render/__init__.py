"""Blocks to Markdown and HTML."""
