"""This is the adapter for `torch.compile`. No other part of tunepool uses anything of Inductor's."""
