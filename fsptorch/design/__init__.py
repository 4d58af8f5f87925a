"""Design spaces, and the search for the best experiments in them."""
