"""The torch modules and kernels that blocks are built from."""
