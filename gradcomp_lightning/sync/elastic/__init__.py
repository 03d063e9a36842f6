"""Elastic training: separate jobs, one on each machine, that share rounds of local steps."""
