"""Small nonlinear ODEs, dy/du = length × f, with their sensitivities."""
