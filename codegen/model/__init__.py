"""What every family plans with: the attention, its arguments, the hardware, memory and warp roles."""
