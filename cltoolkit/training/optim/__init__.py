"""Update the weights: the trained modules, the optimizer and its schedule."""
