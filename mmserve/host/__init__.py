"""The machine around the engine: cores, child processes, and what must precede `import torch`."""
