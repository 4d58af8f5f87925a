"""What the lab does and sees."""
