"""The torch and Triton backends. They share all but the arithmetic of a wave."""
