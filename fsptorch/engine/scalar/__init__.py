"""Small formulas as lists of scalar instructions, which one compiled loop runs for many members."""
