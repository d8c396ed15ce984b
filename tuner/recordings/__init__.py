"""A recording is a folder of launches with their real inputs, which can be tuned without the program that made them."""
