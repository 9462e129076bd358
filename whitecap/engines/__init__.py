"""Runs ONNX graphs on a device. Nothing here knows of diffusion."""
