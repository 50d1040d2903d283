"""Stand-ins for CUDA, cuBLAS and NCCL, on which torch's CUDA build runs without a GPU.

Kernels do nothing and every call is logged. That shows calls and memory, never values or speed.
"""
