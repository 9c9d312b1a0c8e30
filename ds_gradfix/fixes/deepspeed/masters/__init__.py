"""The copies of the weights that an optimizer wrapper takes when it is built."""
