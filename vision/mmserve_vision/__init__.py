"""Images to embeddings. It never imports mmserve: kernels come through `kernels.Kernels`."""
