"""The device thread and what it runs."""
