"""Certificates, the mutual TLS that they are for, and tokens."""
