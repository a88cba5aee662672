"""The `mmserve` command."""
