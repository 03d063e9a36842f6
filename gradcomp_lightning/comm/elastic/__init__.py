"""Machines that come and go: who takes part, and the link between them."""
