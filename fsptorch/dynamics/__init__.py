"""What every method needs: rates over time, their derivatives, and the adjoint pass."""
