"""SQL as local work: schemas, plans, and the programs that run a statement on the node that was asked."""
