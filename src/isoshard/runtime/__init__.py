"""Devices, meshes, local ranks and errors. Importing this package does not import torch."""
