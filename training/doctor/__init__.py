"""What `pipeloom doctor` measures on the ranks."""
