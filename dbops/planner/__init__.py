"""From a statement to a plan: bind its names, estimate its sizes, and choose where each part runs."""
