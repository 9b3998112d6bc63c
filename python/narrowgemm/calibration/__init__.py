"""Rounds a model's weights by what its layers are given on sample inputs."""
