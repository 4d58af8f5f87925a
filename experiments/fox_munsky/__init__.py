"""Fox and Munsky (2019): every figure, and Table 2."""
