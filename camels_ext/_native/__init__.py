"""The compiled kernels: loading them, their operators and their autograd."""
