"""What the server keeps between requests: files and jobs."""
