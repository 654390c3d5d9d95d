"""Who the members are and where each fragment lives: the catalog, the census, placement and the balancer."""
