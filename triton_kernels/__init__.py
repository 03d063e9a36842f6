"""Triton twins of the ops in `gradcomp_lightning.ops`, under the same module and function names.

Triton reads a kernel's annotations as compiler directives, so jitted functions carry only those that it needs.
"""
