"""Writes what Docker, Kubernetes and SageMaker need to serve a bundle."""
