"""What a client with a named key may do."""
