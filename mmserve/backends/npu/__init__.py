"""The Ascend back end."""
