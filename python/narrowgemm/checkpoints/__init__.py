"""The files and quantisation schemes of checkpoints. Nothing here is public."""
