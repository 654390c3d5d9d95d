"""Keeping tables evenly spread. The balancer is balancer.olg; here are the loads that it reads, and its moves."""
