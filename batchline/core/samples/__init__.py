"""Defines a training sample, what a version keeps of its example, and matches it to inputs."""
