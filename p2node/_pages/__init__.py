"""What a browser sees: a node's status page, with its metrics and health, and the replay of a simulation."""
