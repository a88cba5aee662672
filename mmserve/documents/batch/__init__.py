"""What only the `parse` command has: inputs, the page store, output files and progress."""
