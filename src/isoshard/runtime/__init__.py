"""Devices, meshes, the job and errors. Importing this package does not import torch."""
