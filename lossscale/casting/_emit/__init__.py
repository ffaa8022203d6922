"""Building and running the program that the decisions describe."""
