"""Triton twins of the ops in `gradcomp_lightning.ops`."""
