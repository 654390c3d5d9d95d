"""Certificates, and the mutual TLS that they are for."""
