"""A load client for any OpenAI-style server."""
