"""Images to embeddings. Imports nothing else from mmserve; kernels come through `kernels.Kernels`."""
