"""From a call's tensors to a launch: checks, layouts, allocation and the custom op."""
