"""What is inside each block, as specs. No module here imports torch before it is asked to build."""
