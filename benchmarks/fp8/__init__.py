"""The speed and the error of FP8, beside bf16 and the FP8 peers."""
