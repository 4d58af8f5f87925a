"""The finite state projection: states, generator, and the solution on them."""
