"""Whole jobs as their users write them, with random weights and inputs."""
