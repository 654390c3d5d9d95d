"""Files into tables. `reader` gives typed rows and knows nothing of the database; `loader` stores them."""
