"""The runtime: values, tables, elements, fusion and the step of a node. It does no I/O."""
