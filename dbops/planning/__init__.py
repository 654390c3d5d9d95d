"""From a statement's text to stages: bind its names, estimate its sizes, and choose where each part runs."""
