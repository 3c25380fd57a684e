"""Calibration of the emulator on other projects' Blackwell kernels."""
