"""Gradient compression for PyTorch Lightning and Hugging Face Accelerate."""
