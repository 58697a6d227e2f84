"""Whether a model fits a layout and a device, worked out from its config."""
