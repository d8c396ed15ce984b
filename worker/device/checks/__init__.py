"""These modules find the outputs of a launch, and check them against a reference or the other configs."""
